//! Errors in OpenAI's shape.

use std::error::Error;
use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::media::MediaError;
use crate::request::Context;
use crate::tokenizer::TokenizerError;

/// An error may quote the body, and waits in memory until its client reads it.
const MAX_TEXT_BYTES: usize = 2048;

/// What a client is told instead of an answer.
#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        Self {
            status,
            message: shortened(&message.to_string()),
            param: None,
        }
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// A bad request, whose message begins with the parameter that is at fault.
    pub(crate) fn of_param(param: &str, problem: impl Display) -> Self {
        Self::bad_request(format_args!("{param}: {problem}")).for_param(param)
    }

    pub(crate) fn timed_out() -> Self {
        Self::new(
            StatusCode::REQUEST_TIMEOUT,
            "the request has passed its time-out",
        )
    }

    /// A bad request, whose message has `error` and each of its causes.
    fn caused_by(error: &dyn Error) -> Self {
        let causes = std::iter::successors(Some(error), |&error| error.source());
        let messages: Vec<String> = causes.map(ToString::to_string).collect();
        Self::bad_request(messages.join(": "))
    }

    /// Names the parameter that is at fault.
    pub(crate) fn for_param(mut self, param: &str) -> Self {
        self.param = Some(shortened(param));
        self
    }

    pub(crate) fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {
            "message": self.message,
            "type": kind,
            "param": self.param,
            "code": self.status.as_u16(),
        }})
    }
}

fn shortened(text: &str) -> String {
    if text.len() <= MAX_TEXT_BYTES {
        return text.into();
    }
    format!("{}...", &text[..text.floor_char_boundary(MAX_TEXT_BYTES)])
}

impl From<TokenizerError> for ApiError {
    fn from(error: TokenizerError) -> Self {
        Self::caused_by(&error)
    }
}

impl From<MediaError> for ApiError {
    fn from(error: MediaError) -> Self {
        match error {
            MediaError::PromptTooLong(context) => Context(context).exceeded(error),
            _ => Self::caused_by(&error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self.to_json())).into_response()
    }
}

/// Reads the value of the parameter `name`. An error names the key at fault.
pub(crate) fn parse_param<T: DeserializeOwned>(name: &str, value: Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let cause = error.inner().to_string();
        let cause = cause.lines().next().unwrap_or_default();
        let key = format!("{name}.{}", error.path());
        ApiError::bad_request(format_args!("{}: {cause}", key.trim_matches('.'))).for_param(name)
    })
}
