//! Random request bodies, against servers on loopback. `PROPTEST_CASES` sets how many are sent to each.

use std::cell::Cell;
use std::io::Cursor;

use image::{DynamicImage, ImageFormat, Rgba, RgbaImage};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Map, json};

use super::serve::{KEY, Server, finish};
use super::serve_limits::{CHAT, COMPLETION, checkpoint_with_tokenizer, data_url};
use super::*;

const PARAMETERS: &str = "model prompt messages chat_template_kwargs max_tokens max_completion_tokens temperature top_p \
    top_k seed stop stop_token_ids ignore_eos priority timeout stream stream_options return_token_ids user \
    prompt_cache_key metadata n logit_bias tools response_format structured_outputs tool_choice echo logprobs \
    top_logprobs prompt_logprobs min_p min_tokens repetition_penalty presence_penalty frequency_penalty cache_salt \
    continue_final_message";
const INNER_KEYS: &str = "role content type text url image_url video video_url tool_calls include_usage \
    continuous_usage_stats tools eos_token messages add_generation_prompt function name parameters json regex choice \
    grammar 1";
const NUMBERS: &str = "0 1 2 -1 0.5 -0.0 1e-45 1e-300 1e6 1e39 1e308 256 257 258 259 260 319 320 2147483647 \
    -2147483648 4294967295 4294967296 9223372036854775807 18446744073709551615";

fn word(words: &'static str) -> impl Strategy<Value = String> {
    select(Vec::from_iter(words.split_whitespace().map(String::from)))
}

fn number() -> impl Strategy<Value = Value> {
    word(NUMBERS).prop_map(|number| number.parse().unwrap())
}

fn text() -> impl Strategy<Value = Value> {
    let names = word(
        "user system assistant developer tool text image_url video video_url none required json_object data:;base64,",
    );
    prop_oneof![names, "[ a-c\n\0é中😀{}%]{0,12}"].prop_map(Value::from)
}

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        1 => Just(Value::Null),
        2 => any::<bool>().prop_map(Value::from),
        6 => number(),
        2 => text(),
    ];
    leaf.prop_recursive(3, 8, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((word(INNER_KEYS), inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// Mostly none. Each overwrites a byte, or cuts off the rest.
fn damage() -> impl Strategy<Value = Vec<(Index, Option<u8>)>> {
    let edit = (any::<Index>(), prop::option::weighted(0.9, any::<u8>()));
    prop_oneof![3 => Just(Vec::new()), 1 => prop::collection::vec(edit, 1..4)]
}

fn damaged(mut bytes: Vec<u8>, damage: Vec<(Index, Option<u8>)>) -> Vec<u8> {
    for (place, byte) in damage {
        let at = place.index(bytes.len());
        match byte {
            Some(byte) => bytes[at] = byte,
            None => bytes.truncate(at + 1),
        }
    }
    bytes
}

fn image_url() -> impl Strategy<Value = String> {
    let side = || select(vec![1, 2, 17, 32, 65, 210]);
    let format = select(vec![ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP]);
    (side(), side(), format, 0..4, damage()).prop_map(|(width, height, format, colours, damage)| {
        let pixel = |x, y| Rgba([x / 16, y / 16, 7, 255 - x / 16].map(|colour: u32| colour as u8));
        let image = DynamicImage::from(RgbaImage::from_fn(width, height, pixel));
        let image: DynamicImage = match (colours, format) {
            (0, _) => image.into_luma8().into(),
            (1, ImageFormat::Png) => image.into_rgba16().into(),
            (2, ImageFormat::Png | ImageFormat::WebP) => image,
            _ => image.into_rgb8().into(),
        };
        let mut file = Cursor::new(Vec::new());
        image.write_to(&mut file, format).unwrap();
        data_url(&damaged(file.into_inner(), damage))
    })
}

fn part() -> impl Strategy<Value = Value> {
    let frames = || prop::collection::vec(image_url(), 0..4);
    let joined = |urls: Vec<String>| urls.join(",").replace(",data:image/png;base64,", ",");
    prop_oneof![
        4 => text().prop_map(|text| json!({"type": "text", "text": text})),
        4 => image_url().prop_map(|url| json!({"type": "image_url", "image_url": {"url": url}})),
        1 => frames().prop_map(|urls| json!({"type": "video", "video": urls})),
        1 => frames().prop_map(move |urls| json!({"type": "video_url", "video_url": joined(urls)})),
        1 => any_value(),
    ]
}

fn messages() -> impl Strategy<Value = Value> {
    let parts = prop::collection::vec(part(), 0..3).prop_map(Value::from);
    let content = prop_oneof![3 => text(), 6 => parts, 1 => any_value()];
    let message = (word("user system assistant developer tool"), content);
    let message = message.prop_map(|(role, content)| json!({"role": role, "content": content}));
    prop::collection::vec(prop_oneof![12 => message, 1 => any_value()], 1..3).prop_map(Value::from)
}

/// A route, and a body that is near to a good one.
fn request() -> impl Strategy<Value = (&'static str, Vec<u8>)> {
    let token_ids = prop::collection::vec(0..322u32, 0..6).prop_map(Value::from);
    let prompt = prop_oneof![
        prop_oneof![text(), token_ids].prop_map(|prompt| (COMPLETION, "prompt", prompt)),
        messages().prop_map(|messages| (CHAT, "messages", messages)),
    ];
    let value = prop_oneof![number(), any_value()];
    let parameters = prop::collection::vec((word(PARAMETERS), value), 0..3);
    (prompt, parameters, damage()).prop_map(|((route, key, prompt), parameters, damage)| {
        let mut body = Map::from_iter([(key.into(), prompt), ("max_tokens".into(), 2.into())]);
        body.extend(parameters);
        (route, damaged(Value::from(body).to_string().into(), damage))
    })
}

fn fuzz(options: &str) {
    let folder = checkpoint_with_tokenizer();
    let model = folder.path().display();
    let server = Server::start(&format!("--model {model} --max-model-len 128 {options}"));
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let cases = config.cases;
    let answered = Cell::new(0);
    let result = TestRunner::new(config).run(&request(), |(route, body)| {
        let (status, text) = finish(server.open(route, KEY, body.len(), &body));
        let context = format!("{status} {text} for {}", String::from_utf8_lossy(&body));
        if status == 200 {
            answered.set(answered.get() + 1);
            prop_assert!(
                text.contains("\"choices\"") && !text.contains("server_error"),
                "{}",
                context
            );
        } else {
            let error: Value = serde_json::from_str(&text).unwrap();
            prop_assert!(
                [400, 404, 408].contains(&status) && error["error"]["code"] == status,
                "{}",
                context
            );
        }
        Ok(())
    });
    if let Err(failure) = result {
        panic!("{:.4000}", failure.to_string());
    }
    println!("{} of {cases} were answered", answered.get());
    assert!(
        answered.get() > cases / 10,
        "too few bodies get past the first checks"
    );
    server.wait_for("kv_cache_usage_perc", 0.0);
}

#[test]
fn no_body_makes_the_real_server_fail() {
    fuzz("");
}

#[test]
fn no_body_makes_the_simulated_server_fail() {
    fuzz("--simulated");
}
