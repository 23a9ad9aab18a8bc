//! From a body's bytes to its fields, at a cost that is a small multiple of its size.
//!
//! A [`Value`] takes 72 bytes or more, where its JSON may take two. So token ids become no values, `metadata` is
//! skipped, and all else has a limit on its values.

use std::fmt;

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess,
    Unexpected, Visitor,
};
use serde_json::{Map, Value};

use crate::api_error::ApiError;

/// The values that a body may have, besides one for each token of the context. A message has fewer than its tokens.
const SPARE_VALUES: usize = 1 << 16;
/// The fields that may have strings of any length. Serde's errors quote those of the others, at several times the size.
const FIELDS_WITH_LONG_STRINGS: [&str; 4] = [
    "messages",
    "chat_template_kwargs",
    "user",
    "prompt_cache_key",
];
const MAX_STRING_BYTES: usize = 1 << 20;
/// The most prompts in a list. Each costs far more than the few bytes of its JSON.
const MAX_PROMPTS: usize = 4096;
/// When serde_json copies a `Value`, it takes the string under a key like this for JSON, and parses it with no limit.
const RESERVED_KEY_PREFIX: &str = "$serde_json::";

/// What a body has. A field that is null counts as left out.
#[derive(Default)]
pub(super) struct BodyFields {
    pub(super) prompt: Option<PromptField>,
    pub(super) others: Map<String, Value>,
}

/// The `prompt` of a completion, or an item of a list there.
pub(super) enum PromptField {
    Text(String),
    TokenIds(Vec<u32>),
    /// A number outside a list.
    TokenId(u32),
    Several(Vec<PromptField>),
}

/// The values that may still be made, of a body or of the JSON within its strings.
pub(super) struct ValueBudget(usize);

impl ValueBudget {
    pub(super) fn new(max_model_len: u32) -> Self {
        Self(SPARE_VALUES + max_model_len as usize)
    }

    pub(super) fn parse(&mut self, text: &str) -> serde_json::Result<Value> {
        let mut json = serde_json::Deserializer::from_str(text);
        let reader = LimitedValue {
            values_left: &mut self.0,
            allows_long_strings: true,
        };
        let value = reader.deserialize(&mut json)?;
        json.end()?;
        Ok(value)
    }
}

/// Reads a body for a model with a context of `max_model_len`.
pub(super) fn read_fields(bytes: &[u8], max_model_len: u32) -> Result<BodyFields, ApiError> {
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(ApiError::bad_request("the body is not a JSON object"));
    }
    let mut reader = BodyVisitor {
        field: String::new(),
        budget: ValueBudget::new(max_model_len),
    };
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let fields = json.deserialize_map(&mut reader);
    let fields = fields.and_then(|fields| json.end().map(|()| fields));
    fields.map_err(|error| {
        if error.is_data() {
            ApiError::bad_request(format_args!("{:.100}: {error}", reader.field))
                .for_param(&reader.field)
        } else {
            ApiError::bad_request(format_args!("the body is not a JSON object: {error}"))
        }
    })
}

struct BodyVisitor {
    /// The one that is being read.
    field: String,
    budget: ValueBudget,
}

impl<'de> Visitor<'de> for &mut BodyVisitor {
    type Value = BodyFields;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<BodyFields, A::Error> {
        let mut fields = BodyFields::default();
        while let Some(name) = entries.next_key()? {
            self.field = name;
            match self.field.as_str() {
                "prompt" => fields.prompt = entries.next_value()?,
                "metadata" => _ = entries.next_value::<IgnoredAny>()?,
                name => {
                    let value = entries.next_value_seed(LimitedValue {
                        values_left: &mut self.budget.0,
                        allows_long_strings: FIELDS_WITH_LONG_STRINGS.contains(&name),
                    })?;
                    fields.others.insert(name.into(), value);
                }
            }
        }
        fields.others.retain(|_, value| !value.is_null());
        Ok(fields)
    }
}

/// Reads a [`Value`], and fails as soon as it passes a limit.
struct LimitedValue<'a> {
    values_left: &'a mut usize,
    allows_long_strings: bool,
}

impl LimitedValue<'_> {
    fn for_item(&mut self) -> LimitedValue<'_> {
        LimitedValue {
            values_left: self.values_left,
            allows_long_strings: self.allows_long_strings,
        }
    }

    fn check_length<E: Error>(&self, text: &str) -> Result<(), E> {
        if text.len() > MAX_STRING_BYTES && !self.allows_long_strings {
            return Err(E::custom(format_args!(
                "a string has over {MAX_STRING_BYTES} bytes"
            )));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for LimitedValue<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        let Some(left) = self.values_left.checked_sub(1) else {
            return Err(D::Error::custom(
                "the body has far more JSON values than the context has tokens",
            ));
        };
        *self.values_left = left;
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for LimitedValue<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(flag.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        self.check_length(text)?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element_seed(self.for_item())? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            self.check_length(&key)?;
            if key.starts_with(RESERVED_KEY_PREFIX) {
                return Err(A::Error::custom("a key has a reserved name"));
            }
            object.insert(key, entries.next_value_seed(self.for_item())?);
        }
        Ok(object.into())
    }
}

impl<'de> Deserialize<'de> for PromptField {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(PromptVisitor)
    }
}

struct PromptVisitor;

impl<'de> Visitor<'de> for PromptVisitor {
    type Value = PromptField;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string, a list of token ids, or a list of those")
    }

    fn visit_str<E>(self, text: &str) -> Result<PromptField, E> {
        Ok(PromptField::Text(text.into()))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<PromptField, E> {
        let id = u32::try_from(number);
        let id = id.map_err(|_| E::custom(format_args!("{number} is too large for a token id")))?;
        Ok(PromptField::TokenId(id))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<PromptField, A::Error> {
        let mut ids = Vec::new();
        let mut prompts = Vec::new();
        while let Some(item) = items.next_element()? {
            match item {
                PromptField::TokenId(id) if prompts.is_empty() => ids.push(id),
                PromptField::Text(_) | PromptField::TokenIds(_) if ids.is_empty() => {
                    prompts.push(item)
                }
                _ => {
                    return Err(A::Error::invalid_value(
                        Unexpected::Other("mixed list"),
                        &self,
                    ));
                }
            }
            if prompts.len() > MAX_PROMPTS {
                return Err(A::Error::custom(format_args!(
                    "a list has over {MAX_PROMPTS} prompts; send them as several requests"
                )));
            }
        }
        if prompts.is_empty() {
            return Ok(PromptField::TokenIds(ids));
        }
        Ok(PromptField::Several(prompts))
    }
}
