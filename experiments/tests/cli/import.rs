//! From a server's command, config or log to a scenario.

use std::io::Write;
use std::process::Stdio;

use serde_json::json;
use twinfer::import::{Imported, from_text};

use super::*;

/// The settings beside the model and the preset, as `key=value` in order of their keys.
fn settings(imported: &Imported) -> String {
    let mut settings = Vec::new();
    for (key, value) in &imported.settings {
        if !["model.name", "engine.preset"].contains(&key.as_str()) {
            let key = key.trim_start_matches("engine.");
            settings.push(format!("{key}={}", value.to_string().trim_matches('"')));
        }
    }
    settings.sort();
    settings.join(" ")
}

fn import(text: &str) -> Imported {
    from_text(text).unwrap_or_else(|error| panic!("{text}: {error}"))
}

#[test]
fn each_launch_line_gives_its_settings() {
    let expected = read_json(format!("{CASES}/launch-lines/expected.json"));
    assert_eq!(expected.as_object().unwrap().len(), 10);
    for (file, expected) in expected.as_object().unwrap() {
        let imported = json(&format!("import {CASES}/launch-lines/{file}"));
        assert_eq!(imported["settings"], expected["settings"], "{file}");
        assert_eq!(imported["ignored"], expected["ignored"], "{file}");
    }
}

#[test]
fn whatever_a_shell_makes_of_a_script_is_read() {
    for script in [
        "$ vllm serve a/b -tp 4",
        "```bash\r\nvllm serve a/b \\ \r\n  -tp 4\r\n```\r\n",
        "vllm serve a/b \\\r -tp 4\r",
        "```yaml\nmodel: a/b\ntensor-parallel-size: 4\n```",
        "cd /srv && nohup uv run /opt/bin/vllm serve a/b > log 2>&1 -tp 4 &",
        "echo \"Run: vllm serve a/b -tp 8\"; pkill -f 'vllm serve'; sudo -E vllm serve a/b -tp 4",
        "ssh node 'vllm serve a/b -tp 4'",
        "docker run --entrypoint bash vllm/vllm-openai -c \"vllm serve a/b -tp 4\"",
        "docker pull vllm/vllm-openai\npodman run -p 1:2 --name x vllm/vllm-openai --model a/b -tp 4",
        "ARGS=(a/b # it's small\n -tp 2)\nARGS+=(-tp 4)\nNONE=()\nvllm serve \"${ARGS[@]}\" \"${NONE[@]}\" \"$@\"",
        "CMD=\"vllm serve a/b\"\nCMD+=\" -tp 4\"\n$CMD",
        "CMD=\"vllm serve 'a/b' -tp 4\"; eval $CMD",
        ": \"${TP:=4}\"; vllm serve ${1:-a/b} -tp $TP ${EAGER:+--enforce-eager}",
        "N=3; vllm serve a/b `# the layout` -tp $(( (N - 1) * 2 ))",
        "if [ -z \"$TP\" ]; then TP=4; else TP=8; fi\n[ -n \"$EAGER\" ] && MORE=--enforce-eager || MORE=\nvllm serve a/b -tp $TP $MORE",
        "TP=4\nwhile [[ $# -gt 0 ]]; do\n case $1 in\n --tp) TP=$2; shift 2;;\n esac\ndone\nvllm serve a/b -tp $TP",
        "serve() {\n local tp=$1\n vllm serve $MODEL -tp $tp\n}\nMODEL=a/b\nserve 4",
        "cat > notes <<EOF\nvllm serve a/b -tp 8, isn't it\nEOF\nvllm serve a/b -tp 4",
        "vllm serve a/b -tp 4 --nnodes 2 --node-rank $RANK --api-key <key>",
        "log() { echo $1; }; serve() { log hello; vllm serve $1 -tp $2; }; serve a/b 4",
        "[ -z $TOKEN ] && exit 1\nvllm serve a/b -tp 4\nexit\nvllm serve a/b -tp 8",
        "for try in 1 2 3; do vllm serve a/b -tp 4 && break; done",
        "while true; do vllm serve a/b -tp 4; sleep 5; done",
        "vllm serve --allowed-media-domains x.org y.org -tp 4 a/b",
        "[Service]\nExecStart=/opt/bin/vllm serve a/b \\\n -tp 4\nRestart=always",
        "model: a/b\ntensor-parallel-size: 4\nallowed-origins: [x, y]",
        "- image: x/vllm-openai\n  env: [{name: TP, value: '4'}, {name: OWNER, value: a}]\n  args: [$(OWNER)/b, -tp=$(TP)]",
        "services:\n  llm:\n    image: vllm/vllm-openai:latest\n    command: >\n      --model a/b\n      -tp 4\n",
        "spec:\n  containers:\n  - image: mine\n    command: [vllm, serve]\n    args: [a/b, -tp, 4]\n---\nkind: Service\n",
    ] {
        let imported = import(script);
        assert_eq!(
            imported.settings["model.name"].as_str(),
            Some("a/b"),
            "{script}"
        );
        assert_eq!(settings(&imported), "tensor_parallel_size=4", "{script}");
        assert_eq!(imported.warnings, [""; 0], "{script}");
    }
}

#[test]
fn a_flag_means_what_its_engines_parser_makes_of_it() {
    let vllm = [
        (
            "--trust-remote-code a/b --tensor-par=2 --kv-cache-memory 2G",
            "kv_cache_memory_bytes=2147483648 tensor_parallel_size=2",
        ),
        (
            "a/b --enable-chunked-prefill False --max-model-len 32k",
            "enable_chunked_prefill=false max_model_len=32000 max_num_batched_tokens=32000",
        ),
        (
            "a/b --disable-prefix-caching --gpu-memory-utilization .85",
            "enable_prefix_caching=false gpu_memory_utilization=0.85",
        ),
        (
            "a/b -O1 --cudagraph-capture-sizes 1 64 8",
            "cudagraph_mode=piecewise max_cudagraph_capture_size=64",
        ),
        (
            "a/b -cc.cudagraph_mode=NONE -cc '{\"max_cudagraph_capture_size\": 8}' -O1",
            "cudagraph_mode=none",
        ),
        (
            "a/b -sc.method mtp -sc.num_speculative_tokens 2",
            "num_speculative_tokens=2",
        ),
        (
            "a/b --spec-method qwen3_next_mtp",
            "num_speculative_tokens=1",
        ),
        (
            "a/b --limit-mm-per-prompt.image 2 --mm-processor-kwargs '{\"max_pixels\": 9}'",
            "limit_images_per_prompt=2 max_pixels=9",
        ),
        (
            "a/b -q awq_marlin --dtype half",
            "dtype=half model.quantization=int4",
        ),
    ];
    let sglang = [
        (
            "--tp 8 --ep 2 --mem-frac 0.7 --max-total-tokens 1M",
            "expert_parallel_size=2 max_total_tokens=1000000 mem_fraction_static=0.7 tensor_parallel_size=8",
        ),
        (
            "--tp 8 --moe-a2a-backend deepep",
            "enable_expert_parallel=true tensor_parallel_size=8",
        ),
        (
            "--max-prefill-tokens 4Ki --prefill-max-requests 2",
            "policy.max_prefill_tokens=4096 policy.prefill_max_requests=2",
        ),
        (
            "--chunked-prefill-size -1 --context-length 20000",
            "max_model_len=20000 max_num_batched_tokens=20000 policy.max_prefill_tokens=16384",
        ),
        (
            "--speculative-algo NEXTN --cuda-graph-max-bs 33",
            "max_cudagraph_capture_size=136 num_speculative_tokens=3",
        ),
        (
            "--tp 2 --enable-ep-moe",
            "enable_expert_parallel=true tensor_parallel_size=2",
        ),
        (
            "--speculative-algo EAGLE --speculative-draft-model-path c/drafter",
            "",
        ),
        ("--disable-cuda-graph", "enforce_eager=true"),
        ("--disable-prefill-cuda-graph --speculative-num-steps 3", ""),
        (
            "--disaggregation-mode decode",
            "enable_prefix_caching=false",
        ),
    ];
    let vllm = vllm.map(|(flags, expected)| (format!("vllm serve {flags}"), expected));
    let sglang = sglang.map(|(flags, expected)| (format!("sglang serve a/b {flags}"), expected));
    for (line, expected) in vllm.into_iter().chain(sglang) {
        let imported = import(&line);
        assert_eq!(settings(&imported), expected, "{line}");
        assert_eq!(
            imported.settings["model.name"].as_str(),
            Some("a/b"),
            "{line}"
        );
    }
}

#[test]
fn only_an_ignored_flag_that_may_change_the_result_gets_a_warning() {
    let imported = import(
        "VLLM_ATTENTION_BACKEND=X HF_TOKEN=secret vllm serve a/b --api-key secret --enable-lora --host h -q bitsandbytes \
         --speculative-config '{\"method\": \"ngram\", \"num_speculative_tokens\": 5}' --kv-cache-dtype nvfp4 --brand-new 3 $MORE",
    );
    assert_eq!(settings(&imported), "");
    assert_eq!(imported.ignored.len(), 7);
    let warnings = imported.warnings.join("\n");
    for word in [
        "--enable-lora",
        "-q ",
        "--speculative-config",
        "--kv-cache-dtype",
        "--brand-new",
        "$MORE",
        "VLLM_ATTENTION_BACKEND",
    ] {
        assert!(warnings.contains(word), "{word}: {warnings}");
    }
    assert_eq!(imported.warnings.len(), 7, "{warnings}");
    assert!(!twinfer::report::import(&imported).text.contains("secret"));

    let cut = import("vllm serve a/b \\\n # --enforce-eager \\\n -tp 2");
    assert_eq!(settings(&cut), "");
    assert!(cut.warnings[0].starts_with("line 3 begins with a flag"));
}

#[test]
fn several_servers_are_replicas_or_prefill_and_decode() {
    let replicas = "for i in {0..3}; do CUDA_VISIBLE_DEVICES=$i vllm serve a/b --port $((8000 + i)) & done\n\
                    vllm-router --policy round_robin --worker-urls x y";
    assert_eq!(settings(&import(replicas)), "replicas=4 router=round-robin");
    let split = "sglang serve a/b --disaggregation-mode prefill --tp 16 --nnodes 2 --node-rank 0 --context-length 9\n\
                 sglang serve a/b --disaggregation-mode prefill --tp 16 --nnodes 2 --node-rank 1 --context-length 9\n\
                 for port in $(seq 1 2); do sglang serve a/b --disaggregation-mode decode --context-length 9; done";
    assert_eq!(
        settings(&import(split)),
        "decode.enable_prefix_caching=false decode.replicas=2 max_model_len=9 prefill.replicas=1 prefill.tensor_parallel_size=16"
    );
}

#[test]
fn replicas_and_roles_are_found_however_they_are_given() {
    let both = "vllm serve a/b --kv-transfer-config '{\"kv_connector\":\"NixlConnector\",\"kv_role\":\"kv_both\"}'";
    let proxied = format!(
        "for p in 1 2 3; do {both} --port 810$p & done\npython proxy.py --prefiller-ports 8101 8102 --decoder-ports 8103"
    );
    for (script, expected) in [
        (
            "N=3; for (( i = 0; i < $N; i++ )); do vllm serve a/b --port 800$i & done",
            "replicas=3",
        ),
        (
            "spec:\n  replicas: 4\n  template:\n  - {image: vllm/vllm-openai, args: [a/b]}",
            "replicas=4",
        ),
        (
            "llm: {image: vllm/vllm-openai, command: a/b, deploy: {replicas: 2}}",
            "replicas=2",
        ),
        (
            "python -m sglang_router.launch_server --model a/b --dp 2 --router-policy round_robin",
            "replicas=2 router=round-robin",
        ),
        (&proxied, "decode.replicas=1 prefill.replicas=2"),
        (
            "python -m dynamo.vllm --model a/b &\npython -m dynamo.vllm --is-prefill-worker --model a/b",
            "decode.replicas=1 prefill.replicas=1",
        ),
    ] {
        let imported = import(script);
        assert_eq!(settings(&imported), expected, "{script}");
        assert_eq!(imported.warnings, [""; 0], "{script}");
    }
}

#[test]
fn what_is_left_out_or_guessed_gets_one_warning() {
    for (script, expected, warning) in [
        (
            "for host in $(cat hosts); do ssh $host vllm serve a/b; done",
            "",
            "a loop whose length is not known",
        ),
        (
            "if grep x y; then\nvllm serve a/b\nelse\nvllm serve a/b\nfi",
            "",
            "line 4 is taken to run in place of line 2",
        ),
        (
            "A=(-tp 2); grep x y || A+=(--enforce-eager); vllm serve a/b ${A[@]}",
            "tensor_parallel_size=2",
            "$A is not known",
        ),
        (
            "docker run vllm/vllm-openai:v0.6.3 sh -c 'vllm serve a/b'",
            "",
            "vLLM 0.6.3",
        ),
        (
            "vllm serve --model a/b --port 1 2",
            "",
            "belongs to no flag",
        ),
        (
            "vllm serve a/b --load-format bitsandbytes",
            "",
            "--load-format",
        ),
        (
            "vllm serve a/b -cc.cudagraph_mode NONE -cc.mode 0",
            "cudagraph_mode=none",
            "--compilation-config, mode is not",
        ),
        (
            "vllm serve a/b --no-enable-chunked-prefill",
            "enable_chunked_prefill=false",
            "whole context",
        ),
    ] {
        let imported = import(script);
        assert_eq!(imported.settings["model.name"].as_str(), Some("a/b"));
        assert_eq!(settings(&imported), expected, "{script}");
        assert!(
            matches!(&imported.warnings[..], [only] if only.contains(warning)),
            "{script}: {:?}",
            imported.warnings
        );
    }
}

#[test]
fn a_config_file_goes_under_the_command_line_and_its_printed_scenario_plans() {
    let folder = TempDir::new().unwrap();
    write(
        &folder,
        "c.yaml",
        "model: Qwen/Qwen3-8B\nmax-num-seqs: 7\nenforce-eager: yes\ntensor-parallel-size: 4\nport: 1",
    );
    let script = write(
        &folder,
        "serve.sh",
        "touch ran\nvllm serve -tp 2 --config /etc/vllm/c.yaml",
    );
    let (code, scenario, _) = process(&format!("import {script}"));
    assert_eq!(code, 0);
    assert!(scenario.starts_with("# Ignored: --port\n"), "{scenario}");
    let plan = json(&format!("plan {}", write(&folder, "my.toml", scenario)));
    let command = plan["commands"][0].as_str().unwrap();
    for part in [
        "Qwen/Qwen3-8B --tensor-parallel-size 2 ",
        "--max-num-seqs 7 ",
        "--enforce-eager",
    ] {
        assert!(command.contains(part), "{command}");
    }
    let sglang = import("model-path: a/b\ntp-size: 2\ndisable-radix-cache: false");
    assert_eq!(sglang.settings["engine.preset"].as_str(), Some("sglang"));
    assert_eq!(settings(&sglang), "tensor_parallel_size=2");
}

#[test]
fn standard_input_is_read() {
    let mut child = command("import - --json")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(b"docker run vllm/vllm-openai:v0.26.0 a/b")
        .unwrap();
    let imported: Value =
        serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(
        imported["settings"],
        json!({"model.name": "a/b", "engine.preset": "vllm-0.26"})
    );
}

#[test]
fn a_logs_memory_figures_take_the_place_of_the_estimates() {
    let folder = TempDir::new().unwrap();
    let plan_of = |log: &str| {
        let (_, scenario, warnings) = process(&format!("import {CASES}/start-up-logs/{log}.log"));
        assert_eq!(warnings, "", "{log}");
        json(&format!("plan {}", write(&folder, "my.toml", scenario)))
    };
    for (log, cache_gib) in [("vllm-0.35", 48.25), ("vllm-0.26", 43.12)] {
        let plan = plan_of(log);
        for (key, gib) in [
            ("kv_cache_gib", cache_gib),
            ("weights_gib", 26.08),
            ("graphs_used_gib", 0.21),
        ] {
            assert_near(&plan[key], gib, 1e-6);
        }
        let command = plan["commands"][0].as_str().unwrap();
        for part in [
            "Qwen/Qwen3.5-27B --tensor-parallel-size 2 --max-model-len 32768 --max-num-seqs 8 ",
            "FULL_DECODE_ONLY",
            "tokens\":2",
        ] {
            assert!(command.contains(part), "{command}");
        }
    }
    assert_eq!(plan_of("vllm-0.26")["activations_gib"], 2.0);
    for (log, graphs_gib) in [("sglang-1.0", 1.25), ("sglang-0.5", 0.41)] {
        let plan = plan_of(log);
        assert_near(&plan["weights_gib"], 19.52, 1e-6);
        assert_near(&plan["graphs_used_gib"], graphs_gib, 1e-6);
        assert_eq!(
            (number(&plan["num_blocks"]) - 1.0) * number(&plan["block_size"]),
            1187840.0
        );
        let command = plan["commands"][0].as_str().unwrap();
        for part in [
            "--tp-size 2 --attn-dp-size 2 ",
            "--max-running-requests 128 --chunked-prefill-size 8192 ",
            "--max-mamba-cache-size 676 ",
        ] {
            assert!(command.contains(part), "{command}");
        }
    }
}

#[test]
fn what_cannot_be_imported_is_refused_with_its_line_and_its_cure() {
    let folder = TempDir::new().unwrap();
    for (text, words) in [
        ("", &["no `vllm serve` or SGLang command"][..]),
        (
            "\nvllm serve $MODEL",
            &["line 2", "`$MODEL`", "set the variable"],
        ),
        (
            "vllm serve a/b -tp $(nvidia-smi -L | wc -l)",
            &["-tp is given as `$(nvidia-smi)`"],
        ),
        (
            "if grep -q x y; then TP=2; fi; vllm serve a/b -tp $TP",
            &["`$TP`"],
        ),
        (
            "vllm serve a/b --max-num-seqs many",
            &["--max-num-seqs takes a whole number"],
        ),
        (
            "vllm serve a/b -sc {method: mtp}",
            &["-sc takes a JSON object"],
        ),
        ("\n\nvllm serve 'a/b", &["line 3", "not closed"]),
        (
            "vllm serve a/b\nvllm serve a/c",
            &["servers that differ, in lines 1 and 2"],
        ),
        (
            "vllm serve --config none.yaml",
            &["none.yaml", "beside the script"],
        ),
        ("model: a/b\nmax-num-seqs: [", &["line 2"]),
        (
            &format!(
                "for a in {{1..999}}; do for b in {{1..99}}; do x # {}\ndone; done; vllm serve a/b",
                "c".repeat(9999)
            ),
            &["too long"],
        ),
        (
            "again() { again; }; again; vllm serve a/b",
            &["too deeply nested"],
        ),
    ] {
        let file = write(&folder, "serve.sh", text);
        assert_refused(
            &format!("import {file}"),
            &[words, &["serve.sh: "]].concat(),
        );
    }
}
