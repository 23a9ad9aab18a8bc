//! Traces in every format, and ShareGPT files.

use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use twinfer::workload::Workload;
use twinfer::{Scenario, ScenarioBuilder};

use crate::damage::{damaged, edits};
use crate::harness::{fuzz, play_start, write};

const TABLES: &[&str] = &[
    "arrival_s,input_len,output_len,priority,prefix_group,prefix_len,note\n\
     0,100,4,1,a,64,first\n0.5,120,3,0,a,64,second\n2,90,5,2,b,32,third\n2,33,1,0,,,fourth\n",
    "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.68,374,44\r\n2023-11-16 18:15:50,396,9\r\n",
    "Timestamp;Model;Request tokens;Response tokens\n5;ChatGPT;472;18\n45,5;GPT-4;1087;0\n118;ChatGPT;417;27\n",
    "arrived_at\tnum_prefill_tokens\tnum_decode_tokens\thash_ids\n0.0\t1100\t4\t1 2 3\n0.1\t600\t7\t1 4\n",
    "arrival_ms,input_len,output_len,conversation,turn,think_time_ms,class,timeout_s,max_tokens,predicted_output_len\n\
     0,50,4,7,0,,chat,30,16,5\n10,60,4,7,1,250,chat,30,16,3\n10,70,4,8,0,,batch,,,\n20,80,2,7,2,,Chat,1,2,9\n",
    "id,arrival_s,input_len,output_len,preemptions,ending,parent,think_time_s,requested_output_len,prefix_pieces,image_places\n\
     0,0.25,300,4,0,length,,,4,20@1 284@2,196@77/30/1\n1,0.5,400,4,0,length,0,0.1,6,20@1 386@2,196@77/30/1 50@78/310/2\n",
];
const JSON_LINES: &[&str] = &[
    r#"{"timestamp": 0, "input_length": 700, "output_length": 5, "hash_ids": [0, 1]}
{"timestamp": 30, "input_length": 1300, "output_length": 2, "hash_ids": [0, 1, 2], "priority": 3}
{"timestamp": 30, "input_length": 513, "output_length": 9, "hash_ids": [7, 8], "max_tokens": 20}"#,
    r#"{"chat_id": 1, "parent_chat_id": -1, "timestamp": 0.5, "input_length": 40, "output_length": 5, "turn": 1, "hash_ids": [0, 1, 2]}
{"chat_id": 2, "parent_chat_id": 1, "timestamp": 9.25, "input_length": 60, "output_length": 3, "turn": 2, "hash_ids": [0, 1, 3, 4]}
{"chat_id": 3, "parent_chat_id": 1, "timestamp": 9.25, "input_length": 50, "output_length": 3, "turn": 2}"#,
    r#"{"session_id": "a", "timestamp": 10, "input_length": 40, "output_length": 5, "tenant": "x", "timeout_s": 9}
{"session_id": "a", "delay": 500, "input_length": 8, "output_length": 2, "predicted_output_len": 4}
{"session_id": "b", "input_length": 12, "output_length": 6, "think_time_s": 1}"#,
];
const SHAREGPT: &str = r#"[
{"id": "a", "conversations": [{"from": "human", "value": "What is a KV cache?"}, {"from": "gpt", "value": "Keys and values."},
  {"from": "human", "value": "Why?"}, {"from": "gpt", "value": "To save 100 passes."}]},
{"messages": [{"role": "system", "content": null}, {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
]"#;

/// What decides how a trace is read. The first is no change.
const OPTIONS: &[(&str, &str)] = &[
    ("engine.policy", "fcfs"),
    ("engine.policy", "sjf"),
    ("engine.policy", "priority"),
    ("engine.preset", "sglang"),
    ("workload.trace_input", "new"),
    ("workload.trace_input", "whole"),
    ("workload.trace_time_unit", "ns"),
];

fn scenario_of(trace: &Path, (key, value): (&str, &str)) -> twinfer::Result<Scenario> {
    let builder = ScenarioBuilder::new("qwen3.5-0.8b").set(key, value)?;
    builder.set("workload.trace", trace)?.build()
}

fn num_requests(scenario: &Scenario) -> twinfer::Result<usize> {
    Ok(Workload::new(scenario)?.num_requests() as usize)
}

/// Every row has a digit, and no header, title or empty row of the samples has one unless an edit puts it there.
fn rows_under_header(table: &[u8]) -> usize {
    let table = String::from_utf8_lossy(table).to_lowercase();
    let is_header = |line: &&str| line.contains("_len") || line.contains("tokens");
    let lines = table
        .split(['\r', '\n'])
        .skip_while(|line| !is_header(line));
    let rows = lines.filter(|line| line.contains(|character: char| character.is_ascii_digit()));
    rows.filter(|line| !is_header(line)).count()
}

#[test]
fn a_table_is_refused_or_gives_a_request_for_each_row() {
    let inputs = (select(TABLES), edits(), select(OPTIONS));
    fuzz(
        "csv-traces",
        inputs,
        &["trace.csv"],
        |folder, (valid, edits, option)| {
            let table = damaged(valid, &edits);
            let scenario = scenario_of(&write(folder, "trace.csv", &table), option)?;
            assert!(num_requests(&scenario)? >= rows_under_header(&table));
            play_start(&scenario)
        },
    );
}

#[test]
fn stray_quotes_never_cost_a_table_a_row() {
    // A quote opens a cell only at its start, and closes one only at its end.
    let quotes = prop::collection::vec((any::<Index>(), any::<bool>()), 1..=4);
    fuzz(
        "quotes",
        (select(TABLES), quotes),
        &["trace.csv"],
        |folder, (valid, quotes)| {
            let mut table = valid.to_owned();
            for (cell, is_at_start) in quotes {
                let ends = Vec::from_iter(table.match_indices([',', ';', '\t', '\n']));
                let (end, _) = *cell.get(&ends);
                table.insert(if is_at_start { end + 1 } else { end }, '"');
            }
            let scenario = scenario_of(&write(folder, "trace.csv", &table), OPTIONS[0])?;
            assert_eq!(
                num_requests(&scenario)?,
                valid.lines().count() - 1,
                "{table}"
            );
            Ok(())
        },
    );
}

#[test]
fn json_is_refused_or_gives_a_request_for_each_object() {
    let inputs = (select(JSON_LINES), any::<bool>(), edits(), select(OPTIONS));
    fuzz(
        "json-traces",
        inputs,
        &["trace.json"],
        |folder, (lines, is_array, edits, option)| {
            let array = format!("[{}]", lines.replace('\n', ",\n"));
            let json = damaged(if is_array { &array } else { lines }, &edits);
            let scenario = scenario_of(&write(folder, "trace.json", &json), option)?;
            let text = String::from_utf8_lossy(&json);
            let objects = text
                .lines()
                .filter(|line| line.contains("\"input_length\""));
            assert!(num_requests(&scenario)? >= objects.count());
            play_start(&scenario)
        },
    );
}

#[test]
fn a_sharegpt_file_is_refused_or_played() {
    // A dataset is known again by its path, size and time, so each gets a name of its own.
    let inputs = (edits(), 1..4u32, any::<u64>());
    fuzz(
        "sharegpt",
        inputs,
        &["-dataset.json"],
        |folder, (edits, turns, name)| {
            let file = write(
                folder,
                &format!("{name}-dataset.json"),
                damaged(SHAREGPT, &edits),
            );
            let builder = ScenarioBuilder::new("qwen3-8b").set("workload.turns", turns)?;
            play_start(&builder.set("workload.dataset", file)?.build()?)
        },
    );
}
