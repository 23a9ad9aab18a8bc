//! Damaged tables: no row is lost to a stray quote or as a title, and none spoils a profile.

use super::*;

const HEADER: &str = "arrival_s,input_len,output_len,note";
const OPEN: &str = "a quote opens here";

fn trace_command(folder: &TempDir, text: &str) -> String {
    let trace = write(folder, "trace.csv", text);
    format!("simulate llama8b-h100 --set workload.trace={trace}")
}

#[test]
fn a_stray_quote_in_a_trace_is_refused_with_the_line_where_it_opens() {
    let folder = TempDir::new().unwrap();
    let cases = [
        // Nothing closes it.
        ("0,10,2,\"abc\n1,10,2,x\n2,10,2,y\n", 2),
        ("0,10,2,x\n\n1,10,2,\"y", 4),
        ("0,10,2,\"say \"\"hi\"\"\n1,10,2,x\n", 2),
        // It follows a cell with a line break.
        ("0,10,2,\"one\ntwo\"\n1,10,2,\"x\n2,10,2,y\n", 4),
        // Another stray quote closes it, at the start of a cell or at the end of one.
        ("0,10,2,x\n1,10,2,\"a\n2,10,2,b\n3,10,2,\"c\n4,10,2,d\n", 3),
        ("0,10,2,x\n1,10,2,\"a\n2,10,2,b\n3,10,2,27\"\n4,10,2,d\n", 3),
        // Ditto marks.
        ("0,10,2,x\n1,10,2,\"\n2,10,2,\"\n", 3),
    ];
    for (rows, line) in cases {
        for line_end in ["\n", "\r\n", "\r"] {
            let text = format!("{HEADER}\n{rows}").replace('\n', line_end);
            let place = format!("trace.csv: line {line}: {OPEN}");
            assert_refused(&trace_command(&folder, &text), &[&place]);
        }
    }
    let in_header = "A title\narrival_s,input_len,output_len,\"note,priority\n0,10,2,x,1\n";
    assert_refused(&trace_command(&folder, in_header), &["line 2", OPEN]);
}

#[test]
fn quotes_that_lose_nothing_are_read() {
    let folder = TempDir::new().unwrap();
    let text = format!(
        "The \"best\" day, \"so far\n{HEADER}\n\
         0,10,2,\"Dear all,\nred, green, blue, and more\n\"\"1,2\"\"\"\n\
         1,20,2,a 27\" screen\n\
         \"2\",\"30\",2,\"x\" and y\n"
    );
    let summary = json(&trace_command(&folder, &text));
    assert_eq!(summary["completed"], 3);
    assert_eq!(summary["total_input_tokens"], 60);
}

#[test]
fn a_stray_quote_is_refused_in_measured_runs_corrections_and_kernel_tables() {
    let folder = TempDir::new().unwrap();
    let header = "id,model,gpu,engine,isl,osl,concurrency,tpot_mean_ms,notes";
    let run = "qwen3-8b,h100,vllm,9,9,2,7.5";
    let runs = format!("{header}\n1,{run},\"new\n2,{run},old\"\n");
    let runs = write(&folder, "runs.csv", runs);
    assert_refused(&format!("validate {runs}"), &["runs.csv: line 2", OPEN]);

    let runs = write(&folder, "runs.csv", format!("{header}\n1,{run},\n"));
    let fixes = "id,column,value,why\n1,isl,8,\"typo\n1,osl,8,typo\n";
    let fixes = write(&folder, "fixes.csv", fixes);
    let line = format!("validate {runs} --corrections {fixes}");
    assert_refused(&line, &["fixes.csv: line 2", OPEN]);

    let gemms = "gemm_dtype,m,n,k,latency_ms,kernel\nfp8,1,64,64,0.01,\"a\nfp8,2,64,64,0.02,b\n";
    write(&folder, "gemm_vllm-1.csv", gemms);
    let line = format!("calibrate --tables {0} --out {0}", folder.path().display());
    assert_refused(&line, &["gemm_vllm-1.csv: line 2", OPEN]);
}

#[test]
fn rows_above_the_header_are_not_taken_for_a_title() {
    let folder = TempDir::new().unwrap();
    let joined = format!("arival_s,input_len,output_len\r\n0,10,2\r\n{HEADER}\r\n1,10,2,x");
    let words = ["line 2 looks like a row", "header in line 3"];
    assert_refused(&trace_command(&folder, &joined), &words);

    let titled = format!("2024 traffic,,\nRows:,1,\n{HEADER}\n1,10,2,x");
    assert_eq!(json(&trace_command(&folder, &titled))["completed"], 1);
}

#[test]
fn kernel_times_that_give_no_usable_profile_are_refused() {
    let folder = TempDir::new().unwrap();
    let header = "batch_size,isl,num_heads,mla_dtype,gemm_type,kv_cache_dtype,latency_ms";
    let table = header.to_owned() + &"\n1,1,16,bfloat16,fp8_block,fp8,1048576".repeat(7);
    write(&folder, "mla_module_context_vllm-1.csv", table);
    let line = format!("calibrate --tables {0} --out {0}", folder.path().display());
    assert_refused(&line, &["no usable profile"]);
    assert!(!folder.path().join("profile.toml").exists());
}
