//! A checkpoint that says what a test wants it to, since no model that is small enough for a test calls tools.
//!
//! Its one layer adds nothing, so the next token depends on the last alone. Each piece of a script is a token, which
//! makes the next piece all but certain. After a token that is in no script, all tokens are as likely.

use serde_json::json;

use super::*;

const HIDDEN: usize = 192;
const WIDTH: usize = 32;
const END: &str = "<|end|>";
/// The tags are special tokens here, which a text would leave out.
const SPECIAL_TOKENS: [&str; 7] = [
    END,
    "<|assistant|>",
    "<|result|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
];

pub(super) const HERMES_CALL: [&str; 2] = [
    "\n{\"name\": \"weather\", \"argu",
    "ments\": {\"city\": \"Paris\", \"days\": 2}}\n",
];
pub(super) const QWEN_CODER_CALL: [&str; 2] = [
    "\n<function=weather>\n<parameter=city>\nPar",
    "is\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n",
];

/// It reasons and then makes `call`, which its template shows as an example. It answers a result only if the template
/// has found the call's arguments in the chat.
pub(super) fn scripted_model(call: [&str; 2]) -> TempDir {
    scripted_model_without("", call)
}

/// The same, but that it skips one piece.
pub(super) fn scripted_model_without(skipped: &str, call: [&str; 2]) -> TempDir {
    let scripts: [&[&str]; 2] = [
        &[
            "<|assistant|>",
            "<think>",
            "The user asks",
            " about Paris.",
            "</think>",
            "\n\n",
            "<tool_call>",
            call[0],
            call[1],
            "</tool_call>",
            END,
        ],
        &["<|result|>", "It is", " sunny.", END],
    ];
    let mut tokens: Vec<String> = ('\0'..='\x7f').map(String::from).collect();
    for piece in scripts.concat() {
        if !tokens.iter().any(|token| token == piece) {
            tokens.push(piece.into());
        }
    }
    let folder = TempDir::new().unwrap();
    write_tokenizer(&folder, &tokens);
    let mut scripts = scripts.map(<[_]>::to_vec);
    scripts[0].retain(|piece| *piece != skipped);
    write_weights(&folder, &tokens, &scripts);

    let example = call.concat();
    let template = format!(
        "{{% if tools %}}{{{{ tools | tojson }}}} <tool_call>{{% raw %}}{example}{{% endraw %}}</tool_call>{{% endif %}}\
         {{% for message in messages %}}{{{{ message.content }}}}{END}{{% endfor %}}\
         {{% if messages[-1].role == 'tool' and messages[-2].tool_calls[0].function.arguments.days == 2 %}}<|result|>\
         {{% else %}}<|assistant|>{{% if enable_thinking is false %}}<think></think>\n\n{{% endif %}}{{% endif %}}"
    );
    write(&folder, "chat_template.jinja", template);
    folder
}

fn write_tokenizer(folder: &TempDir, tokens: &[String]) {
    let vocab: Value = tokens.iter().zip(0..).collect();
    let tokenizer = json!({
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    });
    write(folder, "tokenizer.json", tokenizer.to_string());
    let config = json!({"eos_token": END, "additional_special_tokens": SPECIAL_TOKENS});
    write(folder, "tokenizer_config.json", config.to_string());
}

fn write_weights(folder: &TempDir, tokens: &[String], scripts: &[Vec<&str>]) {
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": tokens.len(), "hidden_size": HIDDEN,
        "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": WIDTH,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": false,
    });
    write(folder, "config.json", config.to_string());

    let id = |piece: &str| tokens.iter().position(|token| token == piece).unwrap();
    let mut embeddings = vec![0f32; tokens.len() * HIDDEN];
    let mut head = embeddings.clone();
    for token in 0..tokens.len() {
        embeddings[token * HIDDEN + token] = 1.0;
    }
    for pair in scripts.iter().flat_map(|script| script.windows(2)) {
        head[id(pair[1]) * HIDDEN + id(pair[0])] = 4.0;
    }
    let mut tensors = vec![
        (
            "model.embed_tokens".into(),
            vec![tokens.len(), HIDDEN],
            embeddings,
        ),
        ("lm_head".into(), vec![tokens.len(), HIDDEN], head),
    ];
    for norm in [
        "norm",
        "layers.0.input_layernorm",
        "layers.0.post_attention_layernorm",
    ] {
        tensors.push((format!("model.{norm}"), vec![HIDDEN], vec![1.0; HIDDEN]));
    }
    for matrix in [
        "self_attn.q",
        "self_attn.k",
        "self_attn.v",
        "mlp.gate",
        "mlp.up",
        "self_attn.o",
        "mlp.down",
    ] {
        let widens = matches!(matrix, "self_attn.o" | "mlp.down");
        let shape = if widens {
            [HIDDEN, WIDTH]
        } else {
            [WIDTH, HIDDEN]
        };
        tensors.push((
            format!("model.layers.0.{matrix}_proj"),
            shape.into(),
            vec![0.0; HIDDEN * WIDTH],
        ));
    }

    let mut header = json!({});
    let mut data = Vec::new();
    for (name, shape, values) in tensors {
        let start = data.len();
        data.extend(values.into_iter().flat_map(f32::to_le_bytes));
        header[format!("{name}.weight")] =
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    let header_len = (header.len() as u64).to_le_bytes();
    write(
        folder,
        "model.safetensors",
        [&header_len, header.as_bytes(), &data].concat(),
    );
}
