//! From OpenAI's chat messages to the messages that a chat template reads, and the files that they carry.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::json::ValueBudget;
use crate::api_error::ApiError;
use crate::media::Media;

/// No image file is shorter. Without this, a URL of nothing but commas would cost many times its size.
const MIN_FILE_BYTES: usize = 24;

/// Rewrites `messages` into the form that chat templates read, and returns their images and videos in order.
pub(super) fn normalize_messages(
    messages: &mut Value,
    budget: &mut ValueBudget,
) -> Result<Vec<Media>, ApiError> {
    let messages = match messages.as_array_mut() {
        Some(messages) if !messages.is_empty() => messages,
        _ => return refuse("messages must be a list of at least one"),
    };
    let mut media = Vec::new();
    for message in messages {
        normalize_role(message)?;
        normalize_tool_calls(message, budget)?;
        media.extend(normalize_content(&mut message["content"])?);
    }
    Ok(media)
}

fn refuse<T>(message: &str) -> Result<T, ApiError> {
    Err(ApiError::bad_request(message))
}

fn normalize_role(message: &mut Value) -> Result<(), ApiError> {
    match message["role"].as_str() {
        // An answer may have only tool calls or reasoning.
        Some("assistant") if message["content"].is_null() => message["content"] = "".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        Some("developer") => message["role"] = "system".into(),
        Some(role) => return refuse(&format!("the role `{role:.100}` is not supported")),
        None => return refuse("a message has no role"),
    }
    Ok(())
}

/// Templates take a call's arguments as an object, where OpenAI's API has JSON text. Text that is no object, as that of
/// a call that was cut short, becomes an empty one, as in vLLM: or else the chat could never go on.
fn normalize_tool_calls(message: &mut Value, budget: &mut ValueBudget) -> Result<(), ApiError> {
    let calls = match message.get_mut("tool_calls") {
        None | Some(Value::Null) => return Ok(()),
        Some(Value::Array(calls)) => calls,
        Some(_) => return refuse("tool_calls must be a list"),
    };
    for call in calls.iter_mut() {
        if !call["function"]["name"].is_string() {
            return refuse("a tool call must have a function with a name");
        }
        let arguments = &mut call["function"]["arguments"];
        if let Value::String(text) = arguments {
            *arguments = match budget.parse(text) {
                Err(error) if error.is_data() => {
                    return refuse(&format!("a tool call's arguments: {error}"));
                }
                parsed => parsed.unwrap_or_default(),
            };
        }
        if !arguments.is_object() {
            *arguments = json!({});
        }
    }
    // Templates tell a call by the key, and would look for the first.
    if calls.is_empty() {
        message["tool_calls"] = Value::Null;
    }
    Ok(())
}

/// Takes the files out of a message's content. Content that has none becomes one string, which every template reads.
fn normalize_content(content: &mut Value) -> Result<Vec<Media>, ApiError> {
    let parts = match content {
        Value::String(_) => return Ok(Vec::new()),
        Value::Array(parts) => parts,
        _ => return refuse("a message's content must be a string or a list of parts"),
    };
    let mut media = Vec::new();
    for part in parts.iter_mut() {
        let Some(found) = media_of_part(part)? else {
            continue;
        };
        *part = match found {
            Media::Image(_) => json!({"type": "image"}),
            Media::Video(_) => json!({"type": "video"}),
        };
        media.push(found);
    }
    if media.is_empty() {
        let texts = parts.iter().filter_map(|part| part["text"].as_str());
        *content = Vec::from_iter(texts).join("\n").into();
    }
    Ok(media)
}

/// `None` for a part that is text.
fn media_of_part(part: &Value) -> Result<Option<Media>, ApiError> {
    let media = match part["type"].as_str() {
        Some("text") if part["text"].is_string() => return Ok(None),
        Some("image_url") => {
            let file = base64_files(&part["image_url"])?.next();
            Media::Image(decode_file(file.unwrap_or_default())?)
        }
        Some("video_url") => Media::Video(decode_frames(&part["video_url"])?),
        Some("video") => {
            let Some(urls) = part["video"].as_array() else {
                return refuse("a video is a list of frames");
            };
            let mut frames = Vec::new();
            for url in urls {
                frames.extend(decode_frames(url)?);
            }
            Media::Video(frames)
        }
        _ => return refuse("a part must be text, image_url, video_url or video, with that field"),
    };
    Ok(Some(media))
}

/// The files in a data URL, at least one. A video's frames are set apart by commas, as vLLM takes them.
fn base64_files(url: &Value) -> Result<impl Iterator<Item = &str>, ApiError> {
    let url = url["url"].as_str().or(url.as_str()).unwrap_or_default();
    let typed_data = url.strip_prefix("data:").unwrap_or_default();
    let Some((_media_type, data)) = typed_data.split_once(";base64,") else {
        return refuse(
            "the server fetches no URL; send the file itself, as data:image/png;base64,...",
        );
    };
    Ok(data.split(','))
}

fn decode_frames(url: &Value) -> Result<Vec<Vec<u8>>, ApiError> {
    base64_files(url)?.map(decode_file).collect()
}

fn decode_file(base64: &str) -> Result<Vec<u8>, ApiError> {
    match STANDARD.decode(base64.trim()) {
        Ok(file) if file.len() < MIN_FILE_BYTES => {
            refuse("an image is damaged: its file is too short")
        }
        Ok(file) => Ok(file),
        Err(error) => refuse(&format!("a data URL is not valid base64: {error}")),
    }
}
