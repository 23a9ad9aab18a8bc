//! The commands and examples in the README, the manual and `--help`.

use super::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const TWINFER: &str = env!("CARGO_BIN_EXE_twinfer");
// Their commands are those of the reader's own program.
const TUTORIAL: &str = "docs/tutorial.md";
const OWN_KERNELS: &str = "docs/own-kernels.md";

/// The manual's Rust is quoted from these, which are compiled.
const EXAMPLES: [&str; 5] = [
    include_str!("../../examples/stateful.rs"),
    include_str!("../../examples/aging.rs"),
    include_str!("../../examples/kv_memory.rs"),
    include_str!("../../examples/predictor.rs"),
    include_str!("../../examples/own_kernel.rs"),
];

/// The README and the pages under docs/.
fn pages() -> Vec<PathBuf> {
    let files = Path::new(ROOT).join("docs").read_dir().unwrap();
    let mut pages: Vec<PathBuf> = files.map(|file| file.unwrap().path()).collect();
    pages.retain(|path| path.extension().is_some_and(|ending| ending == "md"));
    pages.push(Path::new(ROOT).join("README.md"));
    pages
}

/// Each fenced block, with its language.
fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .map(|block| block.split_once('\n').unwrap())
}

/// With `--help` after them, the arguments are only checked.
fn try_command(program: &Path, line: &str, folder: &Path, only_check: bool) {
    let Some(arguments) = line
        .strip_prefix("twinfer ")
        .or(line.strip_prefix("cargo run --release -- "))
    else {
        return;
    };
    let words = shlex::split(arguments)
        .unwrap()
        .into_iter()
        .take_while(|word| word != ">");
    let output = Command::new(program)
        .args(words)
        .args(only_check.then_some("--help"))
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{line}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
}

/// Blocks of `sh` are run. Those of `console` need a GPU, a download, a server or a minute, and are only checked. A
/// block of `toml`, `csv` or `bash` is saved under the name in its first line.
fn try_page(program: &Path, page: &Path) {
    let (text, folder) = (
        std::fs::read_to_string(page).unwrap(),
        TempDir::new().unwrap(),
    );
    std::os::unix::fs::symlink(
        env!("CARGO_MANIFEST_DIR"),
        folder.path().join("experiments"),
    )
    .unwrap();
    for (language, block) in blocks(&text) {
        match language {
            "toml" | "csv" | "bash" => drop(write(
                &folder,
                block.lines().next().unwrap().trim_start_matches("# "),
                block,
            )),
            "rust" => assert!(
                EXAMPLES.iter().any(|example| example.contains(block)),
                "{block}"
            ),
            _ => block
                .lines()
                .for_each(|line| try_command(program, line, folder.path(), language != "sh")),
        }
    }
}

pub(super) fn example(name: &str) -> PathBuf {
    Path::new(TWINFER).with_file_name("examples").join(name)
}

#[test]
fn the_manuals_commands_work() {
    let has_own_program = |page: &Path| page.ends_with(TUTORIAL) || page.ends_with(OWN_KERNELS);
    for page in pages().iter().filter(|page| !has_own_program(page)) {
        try_page(Path::new(TWINFER), page);
    }
}

#[test]
#[ignore = "needs the examples, which `cargo test` builds"]
fn the_tutorials_commands_work() {
    try_page(&example("aging"), &Path::new(ROOT).join(TUTORIAL));
}

#[test]
#[ignore = "needs g++, and the examples, which `cargo test` builds"]
fn the_commands_for_own_kernels_work() {
    try_page(&example("own_kernel"), &Path::new(ROOT).join(OWN_KERNELS));
}

#[test]
#[ignore = "needs the examples, which `cargo test` builds"]
fn the_stateful_example_runs_with_no_help_from_fcfs() {
    let arguments = "simulate affinity-study --json --set engine.policy=least-attained --set engine.router=gate --set router.max_open=8";
    let output = Command::new(example("stateful"))
        .args(arguments.split(' '))
        .output()
        .unwrap();
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(summary["failed"], 0);
    assert_eq!(summary["fcfs_takeovers"], 0);
}

#[test]
fn the_examples_in_help_are_valid() {
    for name in
        "import plan simulate sweep validate run compare generate serve bench kernels replay calibrate"
            .split(' ')
    {
        let help = process(&format!("{name} --help")).1;
        help.split_once("Examples:\n")
            .unwrap()
            .1
            .lines()
            .for_each(|line| try_command(Path::new(TWINFER), line.trim(), Path::new("."), true));
    }
    assert!(process("completions zsh").1.contains("--served-model-name"));
}

#[test]
fn the_manual_names_every_key_of_the_engine() {
    let page = std::fs::read_to_string(format!("{ROOT}/docs/scenarios.md")).unwrap();
    for key in serde_aux::serde_introspection::serde_introspect::<twinfer_model::EngineSettings>() {
        assert!(page.contains(&format!("`{key}`")), "{key}");
    }
}

#[test]
fn the_manual_names_every_key_of_the_workload() {
    let page = std::fs::read_to_string(format!("{ROOT}/docs/workloads.md")).unwrap();
    for key in
        serde_aux::serde_introspection::serde_introspect::<twinfer::scenario::WorkloadSettings>()
    {
        assert!(page.contains(&format!("`{key}`")), "{key}");
    }
}

#[test]
fn the_manual_lists_all_that_a_policy_or_a_router_can_see() {
    let read = |path: &str| std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap();
    let pages = read("docs/policies.md") + &read("docs/kv-cache.md");
    let mut methods = 0;
    for file in [
        "request.rs",
        "step.rs",
        "admission.rs",
        "policy/interface.rs",
        "router/interface.rs",
        "router/rebalance.rs",
        "router/workers.rs",
        "eviction/interface.rs",
    ] {
        let mut is_in_trait = false;
        for line in read(&format!("scheduler/src/{file}")).lines() {
            is_in_trait = line.starts_with("pub trait") || is_in_trait && line != "}";
            let start = if is_in_trait {
                "    fn "
            } else {
                "    pub fn "
            };
            let Some((name, _)) = line
                .strip_prefix(start)
                .and_then(|rest| rest.split_once('('))
            else {
                continue;
            };
            let is_deprecated = name == "known";
            assert!(
                is_deprecated || pages.contains(&format!("`{name}")),
                "{name} in {file}"
            );
            methods += 1;
        }
    }
    assert!(methods > 50, "only {methods} methods were found");
}

#[test]
fn init_writes_a_scenario_that_runs_and_overwrites_nothing() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("my.toml").display().to_string();
    json(&format!("init {file}"));
    assert_eq!(json(&format!("simulate {file}"))["completed"], 500);
    assert_refused(&format!("init {file}"), &["exists"]);
}

/// The walk through the code names files, which move.
#[test]
fn every_link_of_the_manual_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches('#').trim().to_lowercase();
        kept.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "")
            .replace(' ', "-")
    };
    let mut links = 0;
    for page in pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
        {
            if link.starts_with("http") {
                continue;
            }
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            assert!(target.exists(), "{}: {link}", page.display());
            if !heading.is_empty() {
                let text = std::fs::read_to_string(target).unwrap();
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                assert!(
                    headings.any(|line| anchor(line) == heading),
                    "{}: {link}",
                    page.display()
                );
            }
            links += 1;
        }
    }
    assert!(links > 50, "only {links} links were found");
}
