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
    assert_eq!(compared, 57);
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

#[test]
fn a_changed_copy_or_draft_is_a_difference_and_a_copy_must_take_a_step() {
    let folder = TempDir::new().unwrap();
    for (name, field) in [
        ("50_offload_hit.json", "stores"),
        ("30_drafts_rollback.json", "drafts"),
    ] {
        let mut file = read_json(recording(name));
        let steps = file["steps"].as_array_mut().unwrap();
        let first = steps.iter().position(|step| step[field][0].is_array());
        steps[first.unwrap()][field][0][1] = 99.into();
        let changed = write(&folder, name, file.to_string());
        let (code, stdout, _) = process(&format!("replay {changed}"));
        let differs = format!("Step {} differs", first.unwrap());
        assert!(code == 1 && stdout.contains(&differs), "{stdout}");
    }

    let mut file = read_json(recording("50_offload_hit.json"));
    file["settings"]["transfer_steps"] = 0.into();
    let instant = write(&folder, "instant.json", file.to_string());
    let (code, _, stderr) = process(&format!("replay {instant}"));
    assert!(
        code == 2 && stderr.contains("settings.transfer_steps"),
        "{stderr}"
    );
}
