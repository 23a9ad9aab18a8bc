//! Servers' commands, configs and logs.

use proptest::sample::select;
use twinfer::{import, report};

use crate::damage::{damaged, edits, without_slashes};
use crate::harness::{fuzz, write};

const SCRIPT: &str = r#"
start() { ssh "$1" "sglang serve a/b --tp $((N * 2)) ${ARGS[@]}"; }
ARGS=(--dp 2 `# ranks` --enable-dp-attention --cuda-graph-bs 1 2)
if [ -z "${N:=2}" ]; then exit; elif true; then cat <<EOF
text
EOF
fi
for host in $(seq 1 2); do start $host 2>&1 & done  # twinfer also assumed: hardware.gpu=h200
"#;
const SAMPLES: [&str; 7] = [
    SCRIPT,
    include_str!("../cases/launch-lines/04-vllm-docker.sh"),
    include_str!("../cases/launch-lines/05-vllm-script.sh"),
    include_str!("../cases/launch-lines/06-vllm-config.yaml"),
    include_str!("../cases/launch-lines/08-sglang-dp-attention.sh"),
    include_str!("../cases/start-up-logs/vllm-0.26.log"),
    include_str!("../cases/start-up-logs/sglang-1.0.log"),
];

#[test]
fn a_servers_file_is_refused_or_gives_a_scenario_that_is_valid_toml() {
    fuzz(
        "imports",
        (select(&SAMPLES), edits()),
        &["server.txt"],
        |folder, (valid, edits)| {
            let file = write(
                folder,
                "server.txt",
                without_slashes(damaged(valid, &edits)),
            );
            let imported = import::from_file(file)?;
            let sections: toml::Table = report::import(&imported).text.parse().unwrap();
            assert!(sections["engine"].get("preset").is_some() || sections.contains_key("prefill"));
            Ok(())
        },
    );
}
