use super::*;

fn recording(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/recordings")
        .join(name)
}

#[test]
fn every_field_of_every_vllm_recording_is_reproduced() {
    let files = recording("")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut compared = 0;
    for path in files.filter(|path| path.extension().unwrap() == "json") {
        let recorded = read_json(&path);
        if recorded["outcome"] == "completed" {
            assert_eq!(
                json(&format!("replay {}", path.display()))["steps"],
                recorded["steps"],
                "{path:?}"
            );
            compared += 1;
        }
    }
    assert_eq!(compared, 47);
}

#[test]
fn a_request_on_which_vllm_stalls_is_refused_and_the_next_completes() {
    let replayed = json(&format!(
        "replay {}",
        recording("20_never_fits.json").display()
    ));
    assert_eq!(replayed["refused"][0]["id"], 0);
    assert_eq!(
        replayed["steps"].as_array().unwrap().last().unwrap()["finished"][0],
        1
    );
}

#[test]
fn a_changed_step_is_shown_and_fails_and_a_file_without_steps_is_played() {
    let (folder, mut file) = (
        TempDir::new().unwrap(),
        read_json(recording("03_preempt_fcfs.json")),
    );
    let steps = file["steps"].clone();
    file["steps"][7]["free_blocks"] = 999.into();
    let (code, stdout, _) = process(&format!(
        "replay {}",
        write(&folder, "changed.json", file.to_string())
    ));
    assert!(code == 1 && stdout.contains("Step 7 differs"), "{stdout}");

    file.as_object_mut().unwrap().remove("steps");
    assert_eq!(
        json(&format!(
            "replay {}",
            write(&folder, "bare.json", file.to_string())
        ))["steps"],
        steps
    );
}
