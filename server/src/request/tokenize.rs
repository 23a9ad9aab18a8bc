//! vLLM's `/tokenize` and `/detokenize`. Each takes a body, and returns the JSON of the response.

use serde::Serialize;
use serde_json::json;

use super::json::{PromptField, read_fields};
use super::parameters::Parameters;
use super::prompt::{Chat, PromptEncoder};
use super::take_model_name;
use crate::api_error::ApiError;
use crate::lane::Interest;
use crate::model::ServedModel;

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: u32,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

/// The tokens that a completion of the same `prompt`, or a chat of the same `messages`, would have.
pub(crate) fn tokenize(
    model: &ServedModel,
    body: &[u8],
    interest: &Interest,
) -> Result<String, ApiError> {
    let fields = read_fields(body, model.max_model_len)?;
    let mut parameters = Parameters::new(fields.others);
    take_model_name(&mut parameters, model)?;
    let names_tokens = parameters.take_or("return_token_strs", false)?;
    // Clients count tokens to find out how much they must cut.
    let encoder = PromptEncoder {
        model,
        interest,
        allows_overlong: true,
    };
    let tokens = match fields.prompt {
        None => chat_tokens(&mut parameters, &encoder)?,
        text @ Some(PromptField::Text(_)) => {
            encoder.completion(&mut parameters, text)?.remove(0).tokens
        }
        Some(_) => return Err(ApiError::of_param("prompt", "it must be one string")),
    };
    parameters.refuse_the_rest()?;

    let name = |&id: &u32| model.tokenizer.token_name(id).unwrap_or_default();
    let response = Tokenized {
        count: tokens.len(),
        max_model_len: model.max_model_len,
        token_strs: names_tokens.then(|| tokens.iter().map(name).collect()),
        tokens,
    };
    Ok(serde_json::to_string(&response).expect("it has only numbers and strings"))
}

/// Images are sized from their headers, and not decoded.
fn chat_tokens(parameters: &mut Parameters, encoder: &PromptEncoder) -> Result<Vec<u32>, ApiError> {
    let tools = parameters.take_or("tools", Vec::new())?;
    let chat = encoder.chat(Chat::take(parameters, tools)?)?;
    let model = encoder.model;
    match &model.image_processor {
        Some(processor) if !chat.media.is_empty() => {
            let check = || encoder.interest.check();
            let layout = processor.lay_out(&chat.tokens, &chat.media, &model.tokenizer, &check)?;
            Ok(layout.tokens)
        }
        _ => Ok(chat.tokens),
    }
}

/// The text of `tokens`, with the special ones.
pub(crate) fn detokenize(
    model: &ServedModel,
    body: &[u8],
    _: &Interest,
) -> Result<String, ApiError> {
    let mut parameters = Parameters::new(read_fields(body, model.max_model_len)?.others);
    take_model_name(&mut parameters, model)?;
    let Some(tokens) = parameters.take::<Vec<u32>>("tokens")? else {
        return Err(ApiError::of_param("tokens", "give a list of token ids"));
    };
    parameters.refuse_the_rest()?;
    if !model.tokenizer.has_vocabulary() {
        return Err(ApiError::bad_request("the model has no tokenizer"));
    }
    if let Some(id) = tokens.iter().find(|&&id| id as usize >= model.vocab_size) {
        let problem = format!("the token id {id} is outside the vocabulary");
        return Err(ApiError::of_param("tokens", problem));
    }
    Ok(json!({"prompt": model.tokenizer.decode_prompt(&tokens)?}).to_string())
}
