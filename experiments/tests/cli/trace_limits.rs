//! The manual's limits, in every format of trace.

use super::*;

const LIMIT: u64 = 67_108_864;

/// `plan` reads the whole trace, and simulates none of it.
fn plan_command(folder: &TempDir, text: &str) -> String {
    let trace = write(folder, "trace", text);
    format!("plan llama8b-h100 --set workload.trace={trace}")
}

#[test]
fn every_length_may_reach_the_limit_and_none_may_pass_it() {
    let folder = TempDir::new().unwrap();
    let own = "arrival_s,input_len,output_len";
    let object = r#""timestamp": 0, "input_length": 9, "output_length": 2"#;
    let mut traces = vec![
        format!("{own}\n0,9,2\n1,#,2"),
        format!("{own}\n0,9,2\n1,9,#"),
        format!("{own},prefix_pieces\n0,9,2,\n1,9,2,#@1"),
        "TIMESTAMP,ContextTokens,GeneratedTokens\n\n2023-11-16 18:15:46,#,2".into(),
        "Timestamp,Request tokens,Response tokens\n5,9,2\n6,9,#".into(),
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0,9,2\n1,#,2".into(),
    ];
    for column in [
        "prefix_len",
        "max_tokens",
        "predicted_output_len",
        "requested_output_len",
    ] {
        traces.push(format!("{own},{column}\n0,9,2,\n1,9,2,#"));
    }
    for fields in [
        r#""timestamp": 1, "input_length": #, "output_length": 2"#,
        r#""timestamp": 1, "input_length": 9, "output_length": #"#,
        &format!(r#"{object}, "max_tokens": #"#),
        &format!(r#"{object}, "predicted_output_len": #"#),
    ] {
        traces.push(format!("{{{object}}}\n\n{{{fields}}}"));
        traces.push(format!("[\n{{{object}}},\n{{{fields}}}]"));
    }
    for trace in traces {
        let with = |tokens: u64| plan_command(&folder, &trace.replace('#', &tokens.to_string()));
        json(&with(LIMIT));
        assert_refused(&with(LIMIT + 1), &["line 3", "67108865", "67108864"]);
    }
}

#[test]
fn a_conversation_is_held_to_the_limits_on_its_prompts_and_its_turns() {
    let folder = TempDir::new().unwrap();
    let header = "arrival_s,input_len,output_len,conversation\n";
    let growing = format!("{header}2,30000000,2,a\n0,30000000,2,a\n1,30000000,2,a\n");
    let line = plan_command(&folder, &growing) + " --set workload.trace_input=new";
    assert_refused(&line, &["line 2", "90000004 prompt tokens", "67108864"]);

    let long = |turns| plan_command(&folder, &(header.to_owned() + &"0,9,2,a\n".repeat(turns)));
    json(&long(100_000));
    assert_refused(&long(100_001), &["line 100002", "100001 turns"]);
}

#[test]
fn a_recordings_lengths_are_held_to_the_limit() {
    let folder = TempDir::new().unwrap();
    let text = r#"{"settings": {"num_blocks": 9}, "requests": [{"id": 0, "prompt_len": 4000000000, "output_len": 2}]}"#;
    let line = format!("replay {}", write(&folder, "steps.json", text));
    assert_refused(&line, &["requests[0]: prompt_len", "67108864"]);
}

#[test]
fn a_run_with_wild_predictions_and_no_real_limit_writes_a_trace_that_can_be_read() {
    let folder = TempDir::new().unwrap();
    let workload =
        "num_prompts = 20\noutput_len = 2\nprediction_error = 50\nmax_tokens = 4000000000";
    let text = format!("model.name = 'llama-3.1-8b'\n[workload]\n{workload}");
    let (_, rows) = simulate_text(&folder, &text, "");
    assert!(column(&rows, "predicted_output_len").contains(&(LIMIT as f64)));
    let trace = folder.path().join("out/requests.csv");
    let again = json(&format!(
        "simulate llama8b-h100 --set workload.trace={}",
        trace.display()
    ));
    assert_eq!(again["completed"], 20);
}

#[test]
fn a_row_with_no_time_and_an_empty_session_is_refused() {
    let folder = TempDir::new().unwrap();
    let lengths = r#""input_length": 9, "output_length": 2"#;
    let text = format!("{{\"timestamp\": 0, {lengths}}}\n{{\"session_id\": \"\", {lengths}}}");
    let words = ["line 2: missing field `timestamp`"];
    assert_refused(&plan_command(&folder, &text), &words);
}
