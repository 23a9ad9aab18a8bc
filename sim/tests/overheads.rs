//! What the built-in engines add to a step.

use std::sync::Arc;

use twinfer_model::{EngineSettings, EngineVersion, ModelSpec, Preset, Quantization, Shard};
use twinfer_scheduler::{Chunk, StepCost, StepShape};
use twinfer_sim::{CostModel, Host, Profile};

fn qwen(profile: &Profile, preset: Preset, change: impl FnOnce(&mut EngineSettings)) -> CostModel {
    let model = ModelSpec::preset("qwen3.5-397b-a17b", Some(Quantization::Fp8)).unwrap();
    let mut settings = EngineSettings::defaults(preset, &model, profile.memory.total());
    settings.tensor_parallel_size = 8;
    change(&mut settings);
    let shard = Shard::new(&model, &settings).unwrap();
    CostModel::new(&shard, &settings, Arc::new(profile.clone()))
}

fn decodes(requests: u32, drafts: u32) -> StepShape {
    let tokens = 1 + drafts;
    let mut shape = StepShape::default();
    for _ in 0..requests {
        shape.push(
            Chunk {
                start: 1000,
                tokens,
            },
            tokens,
        );
    }
    shape
}

fn prefill(tokens: u32) -> StepShape {
    let mut shape = StepShape::default();
    shape.push(Chunk { start: 0, tokens }, 1);
    shape
}

fn h100() -> Profile {
    Profile::built_in("h100").unwrap()
}

#[test]
fn a_step_with_a_draft_takes_longer_than_one_without() {
    for gpu in Profile::built_in_names() {
        // The kernels alone must keep the order, whatever an engine adds.
        let mut profile = Profile::built_in(gpu).unwrap();
        profile.host.clear();
        for preset in [Preset::Vllm, Preset::Sglang] {
            let mut models = [0, 1].map(|drafts| {
                qwen(&profile, preset, |settings| {
                    settings.num_speculative_tokens = drafts
                })
            });
            for requests in [1, 2, 4, 8, 16, 32, 64, 128] {
                let [without, with] = [0, 1]
                    .map(|drafts| models[drafts].step_time(&decodes(requests, drafts as u32)));
                assert!(with > without, "{gpu}, {preset}, {requests}");
            }
        }
    }
}

#[test]
fn chunks_of_4096_tokens_lose_to_large_ones_only_in_old_versions_of_sglang() {
    let loss = |version: Option<EngineVersion>| {
        let mut model = qwen(&h100(), Preset::Sglang, |settings| {
            settings.version = version
        });
        4.0 * model.step_time(&prefill(4096)).millis() / model.step_time(&prefill(16384)).millis()
    };
    assert!(loss(None) < 1.2, "{}", loss(None));
    assert!(loss(Some(EngineVersion::new(0, 5, 9))) > 1.5);
}

#[test]
fn a_version_between_two_measured_ones_lies_between_them() {
    let text = "like = 'h100'\n[versions.own.'1.0.0']\nlaunches = 3.0\n[versions.own.'2.0.0']\n[host.own]\neager_op_micros = 10.0";
    let profile = Profile::from_toml(text).unwrap();
    let micros = |major, minor| {
        profile
            .host_of_version("own", Some(EngineVersion::new(major, minor, 0)))
            .eager_op_micros
    };
    assert_eq!(
        [
            micros(0, 9),
            micros(1, 0),
            micros(1, 5),
            micros(2, 0),
            micros(3, 0)
        ],
        [30.0, 30.0, 20.0, 10.0, 10.0]
    );
}

#[test]
fn overlap_shortens_a_small_step_and_hardly_a_large_one() {
    let gain = |shape: StepShape| {
        let mut overlapping = Host::default();
        overlapping.overlap_share = 0.5;
        let time = |host| {
            qwen(&h100(), Preset::Vllm, |_| {})
                .with_host(host)
                .price(&shape)
                .device
                .micros()
        };
        1.0 - time(overlapping) / time(Host::default())
    };
    assert!(gain(decodes(1, 0)) > 0.1 && gain(prefill(8192)) < 0.02);
}

#[test]
fn sglang_has_a_graph_for_its_largest_batch() {
    let mut model = qwen(&h100(), Preset::Sglang, |settings| {
        settings.max_num_seqs = 12
    });
    assert_eq!(
        model.price(&decodes(12, 0)).launch,
        model.price(&decodes(8, 0)).launch
    );
}
