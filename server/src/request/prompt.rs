//! From a request's `prompt` or `messages` to token ids. Work on one that is far too long, or no longer wanted, stops early.

use std::io;

use serde_json::{Map, Value};

use super::context::Context;
use super::json::{PromptField, ValueBudget};
use super::messages::normalize_messages;
use super::parameters::Parameters;
use crate::answer::tags::THINK_END;
use crate::answer::{CallForm, Reasoning};
use crate::api_error::ApiError;
use crate::lane::Interest;
use crate::media::Media;
use crate::model::ServedModel;
use crate::tokenizer::SpecialTokens;

/// Put after a message that is to be continued, to find where it ends in the rendered chat. Its last character shows
/// whether the template trims messages.
const CONTINUATION_MARK: &str = "TWINFER_CONTINUES_HERE ";

/// One prompt of a request.
pub(super) struct EncodedPrompt {
    pub(super) tokens: Vec<u32>,
    /// The text of a completion's prompt, unless it came as token ids.
    pub(super) text: Option<String>,
}

/// The parameters that go into a chat's prompt.
pub(super) struct Chat {
    messages: Value,
    variables: Map<String, Value>,
    continues_final_message: bool,
    special_tokens: SpecialTokens,
}

pub(super) struct ChatPrompt {
    /// They have only placeholders for `media`.
    pub(super) tokens: Vec<u32>,
    pub(super) media: Vec<Media>,
    pub(super) hints: TemplateHints,
}

/// What a template, and the prompt that it has written, tell of the answer.
#[derive(Clone, Copy)]
pub(super) struct TemplateHints {
    pub(super) reasoning: Reasoning,
    pub(super) knows_reasoning: bool,
    pub(super) call_form: Option<CallForm>,
}

impl TemplateHints {
    pub(super) const OF_A_RAW_PROMPT: Self = Self {
        reasoning: Reasoning::Absent,
        knows_reasoning: false,
        call_form: None,
    };
}

impl Chat {
    /// `tools` is the request's, which the caller needs too.
    pub(super) fn take(parameters: &mut Parameters, tools: Vec<Value>) -> Result<Self, ApiError> {
        let continues_final_message = parameters.take_or("continue_final_message", false)?;
        let opens_an_answer =
            parameters.take_or("add_generation_prompt", !continues_final_message)?;
        if continues_final_message && opens_an_answer {
            let problem = "it cannot be true together with add_generation_prompt";
            return Err(ApiError::of_param("continue_final_message", problem));
        }

        let mut variables = Map::new();
        variables.insert("add_generation_prompt".into(), opens_an_answer.into());
        if !tools.is_empty() {
            variables.insert("tools".into(), tools.into());
        }
        if let Some(documents) = parameters.take_value("documents") {
            variables.insert("documents".into(), documents);
        }
        if let Some(effort) = parameters.take::<String>("reasoning_effort")? {
            variables.insert("enable_thinking".into(), (effort != "none").into());
            variables.insert("reasoning_effort".into(), effort.into());
        }
        match parameters.take_value("chat_template_kwargs") {
            None => {}
            Some(Value::Object(own)) => variables.extend(own),
            Some(_) => {
                return Err(ApiError::of_param(
                    "chat_template_kwargs",
                    "it must be an object",
                ));
            }
        }
        Ok(Self {
            messages: parameters.take_value("messages").unwrap_or_default(),
            variables,
            continues_final_message,
            special_tokens: SpecialTokens::added_if(
                parameters.take_or("add_special_tokens", false)?,
            ),
        })
    }
}

/// Tokenizes the prompts of one request.
pub(super) struct PromptEncoder<'a> {
    pub(super) model: &'a ServedModel,
    pub(super) interest: &'a Interest,
    /// Whether a prompt may have more tokens than the context, as one that is only counted may.
    pub(super) allows_overlong: bool,
}

impl PromptEncoder<'_> {
    pub(super) fn completion(
        &self,
        parameters: &mut Parameters,
        field: Option<PromptField>,
    ) -> Result<Vec<EncodedPrompt>, ApiError> {
        let special_tokens =
            SpecialTokens::added_if(parameters.take_or("add_special_tokens", true)?);
        let prompts = match field {
            Some(PromptField::Several(prompts)) => prompts.into_iter().map(Some).collect(),
            one => vec![one],
        };
        let encode = |prompt| self.one_prompt(prompt, special_tokens);
        let encoded: Result<_, _> = prompts.into_iter().map(encode).collect();
        encoded.map_err(|error: ApiError| error.for_param("prompt"))
    }

    fn one_prompt(
        &self,
        prompt: Option<PromptField>,
        special_tokens: SpecialTokens,
    ) -> Result<EncodedPrompt, ApiError> {
        self.interest.check()?;
        match prompt {
            Some(PromptField::Text(text)) => Ok(EncodedPrompt {
                tokens: self.tokenize(&text, special_tokens)?,
                text: Some(text),
            }),
            Some(PromptField::TokenIds(tokens)) => Ok(EncodedPrompt { tokens, text: None }),
            _ => Err(ApiError::bad_request(
                "prompt must be a string, a list of token ids, or a list of those",
            )),
        }
    }

    pub(super) fn chat(&self, chat: Chat) -> Result<ChatPrompt, ApiError> {
        self.encode_chat(chat)
            .map_err(|error| error.for_param("messages"))
    }

    fn encode_chat(&self, mut chat: Chat) -> Result<ChatPrompt, ApiError> {
        let budget = &mut ValueBudget::new(self.model.max_model_len);
        let media = normalize_messages(&mut chat.messages, budget)?;
        if !media.is_empty() && self.model.image_processor.is_none() {
            return Err(ApiError::bad_request("this model takes no images"));
        }
        self.context()
            .check_bytes(chat.messages.to_string().len())?;
        let template = self.model.tokenizer.template(&chat.variables)?;
        let text = if chat.continues_final_message {
            mark_final_message(&mut chat.messages)?;
            cut_at_mark(self.render(chat.messages, chat.variables)?)?
        } else {
            self.render(chat.messages, chat.variables)?
        };
        Ok(ChatPrompt {
            tokens: self.tokenize(&text, chat.special_tokens)?,
            media,
            hints: TemplateHints {
                reasoning: Reasoning::after(&text),
                knows_reasoning: template.mentions(THINK_END),
                call_form: CallForm::of(template),
            },
        })
    }

    fn render(&self, messages: Value, variables: Map<String, Value>) -> Result<String, ApiError> {
        let mut rendered = RenderedChat {
            encoder: self,
            bytes: Vec::new(),
            refusal: None,
        };
        let tokenizer = &self.model.tokenizer;
        if let Err(error) = tokenizer.render_chat(messages, variables, &mut rendered) {
            return Err(rendered.refusal.unwrap_or(error.into()));
        }
        Ok(String::from_utf8(rendered.bytes).expect("a template writes text"))
    }

    fn tokenize(&self, text: &str, special_tokens: SpecialTokens) -> Result<Vec<u32>, ApiError> {
        self.context().check_bytes(text.len())?;
        let check = |tokens_so_far| {
            if !self.allows_overlong {
                self.context().check_tokens_so_far(tokens_so_far)?;
            }
            self.interest.check()
        };
        self.model.tokenizer.tokenize(text, special_tokens, check)
    }

    fn context(&self) -> Context {
        Context(self.model.max_model_len)
    }
}

fn mark_final_message(messages: &mut Value) -> Result<(), ApiError> {
    let last = messages
        .as_array_mut()
        .and_then(|messages| messages.last_mut());
    let Some(Value::String(content)) = last.map(|message| &mut message["content"]) else {
        return Err(ApiError::bad_request(
            "a message that is continued may have only text",
        ));
    };
    *content += CONTINUATION_MARK;
    Ok(())
}

fn cut_at_mark(mut text: String) -> Result<String, ApiError> {
    let Some(offset) = text.rfind(CONTINUATION_MARK.trim_end()) else {
        return Err(ApiError::bad_request(
            "the chat template leaves out the message that is to be continued",
        ));
    };
    let is_trimmed = !text[offset..].starts_with(CONTINUATION_MARK);
    text.truncate(offset);
    if is_trimmed {
        text.truncate(text.trim_end().len());
    }
    Ok(text)
}

/// What a template writes. It may be far longer than the body, if a long variable is repeated for each message.
struct RenderedChat<'a> {
    encoder: &'a PromptEncoder<'a>,
    bytes: Vec<u8>,
    /// Why a write has failed.
    refusal: Option<ApiError>,
}

impl io::Write for RenderedChat<'_> {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        let fits = self
            .encoder
            .context()
            .check_bytes(self.bytes.len() + more.len());
        if let Err(refusal) = fits.and(self.encoder.interest.check()) {
            self.refusal = Some(refusal);
            return Err(io::ErrorKind::Other.into());
        }
        self.bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
