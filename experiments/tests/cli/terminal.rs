//! What users' text can do to a terminal or a shell: nothing.

use super::*;

/// The exit code, and all that the program prints. It may take ten seconds of CPU time.
fn run_in(folder: &TempDir, arguments: &[&str]) -> (i32, String) {
    let output = Command::new("bash")
        .args([
            "-c",
            r#"ulimit -t 10; exec "$@" 2>&1"#,
            "bash",
            env!("CARGO_BIN_EXE_twinfer"),
        ])
        .args(arguments)
        .current_dir(folder)
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    (output.status.code().unwrap_or(-1), text)
}

#[test]
fn a_very_long_name_is_refused_at_once_with_its_cure_and_is_not_repeated_whole() {
    let folder = TempDir::new().unwrap();
    let model = "model.name = 'qwen3-8b'";
    for long in [
        "k".repeat(2_000_000),
        "k_".repeat(1_000_000),
        "k ".repeat(1_000_000),
    ] {
        for (text, cure) in [
            (format!("{model}\nengine.'{long}' = 1"), "max_num_seqs"),
            (format!("{model}\n['{long}']"), "the choices are"),
            (format!("model.name = '{long}'"), "qwen3-8b"),
            (format!("model.name = 'a/{long}'"), "qwen3-8b"),
            (format!("{model}\nhardware.gpu = '{long}'"), "h200"),
            (format!("{model}\nengine.policy = '{long}'"), "fcfs"),
            (format!("{model}\nengine.preset = '{long}'"), "sglang"),
            (
                format!("{model}\nengine.policy = 'vtc'\npolicy.'{long}' = 1"),
                "weights",
            ),
        ] {
            write(&folder, "long.toml", &text);
            let (code, printed) = run_in(&folder, &["plan", "long.toml"]);
            let is_clear = printed.len() < 2100 && printed.contains(cure);
            assert!(code == 2 && is_clear, "{text:.60}: {code}: {printed:.2000}");
        }
    }
}

#[test]
fn a_very_long_name_in_a_table_or_an_argument_is_not_repeated_whole() {
    let folder = TempDir::new().unwrap();
    let long = "k".repeat(100_000);
    let runs = format!("id,model,gpu,engine,isl,osl,concurrency\n{long},{long},h100,vllm,9,9,2");
    write(&folder, "runs.csv", runs);
    let trace = format!("arrival_s,input_len,output_len,class\n0,9,2,{long}\n0,9,2,b");
    write(&folder, "trace.csv", trace);
    for (arguments, expected_code) in [
        (&["validate", "runs.csv"][..], 0),
        (&["simulate", "--set", "workload.trace=trace.csv"], 0),
        (&[&long], 2),
        (&["sweep", "--gpus", &long], 2),
    ] {
        let (code, printed) = run_in(&folder, arguments);
        assert_eq!(code, expected_code, "{printed:.2000}");
        assert!(
            printed.contains("k[...]k") && printed.len() < 20_000,
            "{printed:.2000}"
        );
    }
}

#[test]
fn control_characters_are_escaped_in_errors_warnings_tables_titles_and_json() {
    let folder = TempDir::new().unwrap();
    let odd = "a\u{1b}[2J\u{9b}\u{7}z";
    write(
        &folder,
        "bad.csv",
        format!("arrival_s,input_len,output_len\n0,{odd},2"),
    );
    let header = "id,model,gpu,engine,isl,osl,concurrency,tpot_mean_ms,flags";
    let rows = format!("{odd},qwen3-8b,h100,vllm,9,9,2,7,--{odd}\n2,qwen3-8b,{odd},vllm,9,9,2,7,");
    write(&folder, "runs.csv", format!("{header}\n{rows}"));
    write(&folder, "broken.toml", format!("[model]\nname = {odd}"));
    let in_toml = r"a\u001b[2J\u009b\u0007z";
    write(
        &folder,
        "gpu.toml",
        format!("like = 'h100'\ndevice.name = \"{in_toml}\""),
    );
    let key = format!("engine.{odd}=1");
    let on_gpu = [
        "--set",
        "hardware.gpu=gpu.toml",
        "--set",
        "workload.num_prompts=2",
    ];
    for arguments in [
        &["simulate", "--set", "workload.trace=bad.csv"][..],
        &["validate", "runs.csv"],
        &["validate", "runs.csv", "--json"],
        &["plan", "broken.toml"],
        &["plan", "--set", &key],
        &["replay", odd],
        &[&["plan", "llama8b-h100"][..], &on_gpu].concat(),
        &[&["simulate", "llama8b-h100", "-v"][..], &on_gpu].concat(),
    ] {
        let (_, printed) = run_in(&folder, arguments);
        let is_raw = |character: char| character.is_control() && character != '\n';
        assert!(!printed.contains(is_raw), "{arguments:?}: {printed:?}");
        let is_shown = printed.to_lowercase().contains(&in_toml.to_lowercase());
        assert!(is_shown, "{arguments:?}: {printed}");
    }
}

#[test]
fn a_line_break_in_a_name_starts_no_line_of_its_own() {
    let folder = TempDir::new().unwrap();
    write(
        &folder,
        "bad.csv",
        "arrival_s,input_len,output_len\n0,\"x\nDone\",2",
    );
    for setting in [
        "workload.trace=bad.csv",
        "workload.trace=x\nDone",
        "hardware.gpu=x\nDone",
    ] {
        let (code, printed) = run_in(&folder, &["plan", "--set", setting]);
        assert_eq!((code, printed.lines().count()), (2, 1), "{printed}");
    }
}

/// The words that a shell makes of what is printed after `start`, on that line.
fn words_after(start: &str, printed: &str) -> Vec<String> {
    let (_, rest) = printed.split_once(start).expect(printed);
    let script = format!(r"printf '%s\0' {}", rest.lines().next().unwrap());
    let output = Command::new("bash").args(["-c", &script]).output().unwrap();
    let words = String::from_utf8(output.stdout).unwrap();
    words.split_terminator('\0').map(String::from).collect()
}

#[test]
fn a_shell_reads_each_printed_command_as_it_is_meant() {
    let folder = TempDir::new().unwrap();
    let gemms = "gemm_dtype,m,n,k,latency_ms\nfp8,1,64,64,0.01\nfp8,2,64,64,0.01\nfp8,4,64,64,0.01";
    write(&folder, "gemm_vllm-1.csv", gemms);
    for name in ["my file;x", "it's $HOME", "a\u{1b}'\\\nb"] {
        let file = format!("{name}.toml");
        let (_, printed) = run_in(&folder, &["init", &file]);
        assert_eq!(words_after("twinfer simulate", &printed), [file]);

        let (_, printed) = run_in(&folder, &["kernels", "sources", name]);
        assert_eq!(words_after("--kernels", &printed), [name]);

        let (_, printed) = run_in(&folder, &["calibrate", "--tables", ".", "--out", name]);
        let setting = format!("hardware.gpu={name}/profile.toml");
        assert_eq!(words_after("--set", &printed), [setting]);
    }
    let (_, printed) = run_in(&folder, &["init", "--", "-a.toml"]);
    assert_eq!(words_after("twinfer simulate", &printed), ["./-a.toml"]);
}
