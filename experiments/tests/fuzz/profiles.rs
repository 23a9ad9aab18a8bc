//! Hardware profiles, and the tables of kernel times that they are fitted to.

use proptest::sample::select;
use twinfer::calibrate;
use twinfer::scenario::{Profile, load_profile};

use crate::damage::{damaged, edits};
use crate::harness::{fuzz, play_whole, small_scenario, write};

const PROFILES: &[&str] = &[
    include_str!("../format-1/profile.toml"),
    include_str!("../../../sim/profiles/a100.toml"),
];
/// Each with a model and its ranks.
const DEPLOYMENTS: &[(&str, u32)] = &[
    ("smollm2-135m", 1),
    ("qwen3.5-0.8b", 2),
    ("qwen3-30b-a3b", 4),
];

/// A file's name, its header, and a row in which `#` stands for a size.
#[rustfmt::skip]
const KERNEL_TABLES: &[(&str, &str, &str)] = &[
    ("gemm_vllm-1.csv", "gemm_dtype,m,n,k,latency_ms", "bfloat16,#,4096,4096"),
    ("moe_vllm-1.csv", "moe_dtype,num_tokens,hidden_size,inter_size,topk,num_experts,moe_tp_size,moe_ep_size,distribution,latency_ms",
        "bfloat16,#,2048,768,8,128,1,1,power_law_1.01"),
    ("attn_context_vllm-1.csv", "batch_size,isl,num_heads,num_key_value_heads,head_dim,kv_cache_dtype,window_size,latency_ms", "2,#,32,8,128,bfloat16,0"),
    ("attn_generation_vllm-1.csv", "batch_size,step,num_heads,num_key_value_heads,head_dim,kv_cache_dtype,latency_ms", "#,1000,32,8,128,fp8"),
    ("gdn_vllm-1.csv", "kernel,batch_size,seq_len,d_conv,num_k_heads,head_k_dim,num_v_heads,head_v_dim,latency_ms", "chunk_gdr,1,#,4,16,128,32,128"),
    ("custom_allreduce_vllm-1.csv", "num_gpus,message_size,backend,latency_ms", "4,#,vllm_graph"),
    ("nccl-1.csv", "op_name,nccl_dtype,num_gpus,message_size,latency_ms", "alltoall,half,4,#"),
    ("deepep_ll_sglang-1.csv", "node_num,hidden_size,num_token,num_topk,combine_avg_t_us,dispatch_avg_t_us", "1,2048,#,8,11"),
    ("mla_generation_vllm-1.csv", "batch_size,step,num_heads,kv_cache_dtype,latency_ms", "#,1000,16,fp8"),
    ("mla_module_context_vllm-1.csv", "batch_size,isl,num_heads,mla_dtype,gemm_type,kv_cache_dtype,latency_ms", "1,#,16,bfloat16,fp8_block,fp8"),
];
const SIZES: [u32; 10] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512];

fn kernel_table(header: &str, row: &str) -> String {
    let timed = |size: u32| {
        let time = 0.01 + 0.0004 * f64::from(size);
        format!("{},{time:.5}\n", row.replace('#', &size.to_string()))
    };
    format!("{header}\n{}", SIZES.map(timed).concat())
}

#[test]
fn a_profile_is_refused_or_simulated_and_written_again() {
    let inputs = (select(PROFILES), edits(), select(DEPLOYMENTS));
    fuzz(
        "profiles",
        inputs,
        &["profile.toml"],
        |folder, (valid, edits, (model, ranks))| {
            write(folder, "deployment.txt", format!("{model} {ranks}"));
            let scenario = small_scenario()
                .model(model)
                .set("engine.tensor_parallel_size", ranks)?
                .set(
                    "hardware.gpu",
                    write(folder, "profile.toml", damaged(valid, &edits)),
                )?
                .build()?;
            let text = scenario.profile().to_toml();
            assert_eq!(Profile::from_toml(&text).unwrap().to_toml(), text);
            play_whole(&scenario)
        },
    );
}

#[test]
fn a_kernel_table_is_refused_or_gives_a_profile_that_can_be_read() {
    let mut base = load_profile("a100").unwrap();
    // It would take most of each case to write and read them.
    base.laws.clear();
    base.track_record = Default::default();
    let inputs = (select(KERNEL_TABLES), edits());
    fuzz(
        "kernel-tables",
        inputs,
        &["kernel-tables"],
        |folder, ((name, header, row), edits)| {
            write(folder, name, damaged(&kernel_table(header, row), &edits));
            let profile = calibrate::from_tables(folder, &base)?;
            let file = write(folder, "profile.toml", profile.to_toml());
            let scenario = small_scenario().set("hardware.gpu", file)?.build();
            play_whole(&scenario.unwrap())
        },
    );
}
