//! From a request's pieces to a response, whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;
use twinfer_scheduler::RequestId;

use super::driver::{Command, Piece};
use super::error::ApiError;
use super::routes::Shared;

/// How a client wants its answer.
pub(super) struct Form {
    pub(super) id: RequestId,
    pub(super) model: String,
    pub(super) is_chat: bool,
    pub(super) prompt_tokens: usize,
    pub(super) stream: bool,
    pub(super) final_usage: bool,
    pub(super) continuous_usage: bool,
    pub(super) token_ids: bool,
}

/// An answer under way. Dropping it, as happens when the client hangs up, cancels the request.
pub(super) struct Answer {
    form: Form,
    pieces: UnboundedReceiver<Result<Piece, ApiError>>,
    shared: Arc<Shared>,
    created: u64,
    generated: usize,
    is_over: bool,
}

impl Drop for Answer {
    fn drop(&mut self) {
        if !self.is_over {
            self.shared.mailbox.send(Command::Cancel(self.form.id));
        }
    }
}

pub(super) fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Answer {
    pub(super) fn new(
        form: Form,
        pieces: UnboundedReceiver<Result<Piece, ApiError>>,
        shared: Arc<Shared>,
    ) -> Self {
        Self {
            form,
            pieces,
            shared,
            created: unix_time(),
            generated: 0,
            is_over: false,
        }
    }

    async fn next(&mut self) -> Result<Piece, ApiError> {
        let stopped = || {
            Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the engine has stopped",
            ))
        };
        let piece = self.pieces.recv().await.unwrap_or_else(stopped);
        self.is_over = !matches!(piece, Ok(Piece { end: None, .. }));
        piece.inspect(|piece| self.generated += piece.ids.len())
    }

    fn usage(&self, piece: &Piece) -> Value {
        let (prompt, output) = (self.form.prompt_tokens, self.generated);
        let details = piece
            .end
            .map(|(_, cached)| json!({"cached_tokens": cached}));
        json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output, "prompt_tokens_details": details})
    }

    fn to_json(&self, piece: &Piece) -> Value {
        let Form {
            id,
            ref model,
            is_chat,
            stream,
            ..
        } = self.form;
        let mut choice = json!({"index": 0, "logprobs": null, "finish_reason": piece.end.map(|(reason, _)| reason)});
        let (prefix, object, key, content) = match (is_chat, stream) {
            (false, _) => ("cmpl", "text_completion", "text", json!(piece.text)),
            (true, false) => (
                "chatcmpl",
                "chat.completion",
                "message",
                json!({"content": piece.text}),
            ),
            (true, true) => (
                "chatcmpl",
                "chat.completion.chunk",
                "delta",
                json!({"content": piece.text}),
            ),
        };
        choice[key] = content;
        if is_chat && self.generated == piece.ids.len() {
            choice[key]["role"] = "assistant".into();
        }
        if self.form.token_ids {
            choice["token_ids"] = json!(piece.ids);
        }
        let id = format!("{prefix}-{}-{}", self.created, id.0);
        let mut json = json!({"id": id, "object": object, "created": self.created, "model": model, "choices": [choice]});
        if !stream || self.form.continuous_usage {
            json["usage"] = self.usage(piece);
        }
        json
    }

    fn events(&self, piece: Result<Piece, ApiError>) -> Vec<String> {
        let mut events = vec![
            piece
                .as_ref()
                .map_or_else(ApiError::to_json, |piece| self.to_json(piece)),
        ];
        if let Some(piece) = piece.ok().filter(|_| self.is_over && self.form.final_usage) {
            events.push(events[0].clone());
            (events[1]["choices"], events[1]["usage"]) = (json!([]), self.usage(&piece));
        }
        events
            .iter()
            .map(Value::to_string)
            .chain(self.is_over.then(|| "[DONE]".into()))
            .collect()
    }

    /// It waits for the first piece, so that a request that is refused gets a status that says so.
    pub(super) async fn into_response(mut self) -> Result<Response, ApiError> {
        let mut first = self.next().await?;
        if self.form.stream {
            let begun = stream::iter([self.events(Ok(first))]);
            let rest = stream::unfold(self, |mut answer| async {
                let piece = if answer.is_over {
                    return None;
                } else {
                    answer.next().await
                };
                Some((answer.events(piece), answer))
            });
            let events = begun
                .chain(rest)
                .flat_map(stream::iter)
                .map(|data| Ok::<_, Infallible>(Event::default().data(data)));
            return Ok(Sse::new(events).into_response());
        }
        while !self.is_over {
            let Piece { text, ids, end } = self.next().await?;
            first.text += &text;
            first.ids.extend(ids);
            first.end = end;
        }
        Ok(Json(self.to_json(&first)).into_response())
    }
}
