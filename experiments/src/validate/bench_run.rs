//! One run in a benchmark tool's result file: what was sent, and what was measured.

use serde_json::Value;

use super::measurement::{Figure, Statistic};
use crate::scenario::{Document, check_model};

/// The keys of each figure, best first for each metric. SGLang has names of its own for two.
const FIGURE_KEYS: [(&str, Statistic); 10] = [
    ("mean_ttft_ms", Statistic::MEAN_TTFT),
    ("median_ttft_ms", Statistic::MEDIAN_TTFT),
    ("mean_tpot_ms", Statistic::MEAN_TPOT),
    ("median_tpot_ms", Statistic::MEDIAN_TPOT),
    ("total_token_throughput", Statistic::TOTAL_TOKENS),
    ("total_throughput", Statistic::TOTAL_TOKENS),
    ("output_throughput", Statistic::OUTPUT_TOKENS),
    ("median_itl_ms", Statistic::MEDIAN_ITL),
    ("mean_e2el_ms", Statistic::MEAN_E2EL),
    ("mean_e2e_latency_ms", Statistic::MEAN_E2EL),
];
/// The scenario's range of lengths is the run's if its middle is within this share of the run's mean.
const RANGE_TOLERANCE: f64 = 0.1;

pub(super) struct BenchResult<'a>(pub(super) &'a Value);

impl BenchResult<'_> {
    pub(super) fn is_twinfers(&self) -> bool {
        self.0["kind"] == "measured" && self.0["format"].is_number()
    }

    /// At most one for each metric.
    pub(super) fn figures(&self) -> Vec<Figure> {
        let figure = |&(key, statistic)| Some(Figure::new(statistic, self.positive(key)?));
        let mut figures: Vec<Figure> = FIGURE_KEYS.iter().filter_map(figure).collect();
        figures.dedup_by_key(|figure| figure.statistic.metric);
        figures
    }

    /// The server's `settings` with the run's own load and lengths.
    pub(super) fn with_workload(&self, mut settings: Document) -> Result<Document, String> {
        let completed = self.completed()?;
        self.set_count(&mut settings, "max_concurrency");
        let sent = self.positive("num_prompts").unwrap_or(completed);
        settings.insert("workload", "num_prompts", sent as i64);
        if settings.get("workload", "trace").is_some() {
            return Ok(settings);
        }
        for key in ["request_rate", "burstiness"] {
            if self.0[key].is_null() {
                continue;
            }
            if self.number(key).is_none() {
                return Err(format!("its {key} {} is not a number", self.0[key]));
            }
            settings.insert("workload", key, self.positive(key).unwrap_or(f64::INFINITY));
        }
        for side in ["input", "output"] {
            self.set_length(&mut settings, side, completed)?;
        }
        Ok(settings)
    }

    pub(super) fn completed(&self) -> Result<f64, String> {
        self.positive("completed")
            .ok_or_else(|| "no request completed in it".into())
    }

    /// vLLM writes some numbers as text, such as a rate of `"inf"`.
    fn number(&self, key: &str) -> Option<f64> {
        let value = &self.0[key];
        value.as_f64().or_else(|| value.as_str()?.parse().ok())
    }

    fn positive(&self, key: &str) -> Option<f64> {
        self.number(key)
            .filter(|&number| number > 0.0 && number.is_finite())
    }

    /// A server may call its model anything, so a name that gives no model leaves the scenario's.
    pub(super) fn set_model(&self, settings: &mut Document) {
        let names = [
            &self.0["model_id"],
            &self.0["tokenizer_id"],
            &self.0["server_info"]["model_path"],
        ];
        let names: Vec<&str> = names.into_iter().filter_map(Value::as_str).collect();
        // A revision is one of the scenario's own model, which may have no other.
        if settings.get("model", "revision").is_some() {
            let own = settings.get("model", "name").and_then(|name| name.as_str());
            if own.is_some_and(|own| names.contains(&own)) {
                return;
            }
        }
        let is_known = |name: &&&str| check_model(name, None, &settings.inputs).is_ok();
        if let Some(&name) = names.iter().find(is_known) {
            settings.insert("model", "name", name);
            settings.remove("model", "revision");
        } else if let Some(name) = names.first() {
            tracing::warn!(
                "the result's model `{name}` is not known, so it is taken to be the scenario's"
            );
        }
    }

    /// A null means that the run had no such limit.
    fn set_count(&self, settings: &mut Document, key: &str) {
        if self.0.get(key).is_some() {
            settings.remove("workload", key);
        }
        if let Some(count) = self.positive(key) {
            settings.insert("workload", key, count as i64);
        }
    }

    /// `side` is `input` or `output`.
    fn set_length(
        &self,
        settings: &mut Document,
        side: &str,
        completed: f64,
    ) -> Result<(), String> {
        let key = format!("{side}_len");
        if let Some(range) = self.sglang_range(side) {
            settings.insert("workload", &key, range.to_vec());
            return Ok(());
        }
        let total_key = format!("total_{side}_tokens");
        let total = self
            .positive(&total_key)
            .ok_or_else(|| format!("it has no {total_key}"))?;
        let mean = total / completed;
        let stated = settings.get("workload", &key).cloned();
        let range = stated.and_then(|value| value.try_into::<[f64; 2]>().ok());
        let is_around_mean =
            |[low, high]: [f64; 2]| (low.midpoint(high) / mean - 1.0).abs() <= RANGE_TOLERANCE;
        if !range.is_some_and(is_around_mean) {
            settings.insert("workload", &key, mean.round() as i64);
        }
        Ok(())
    }

    /// SGLang's random datasets draw lengths from a share of the stated one, and at least 1, up to all of it. It writes
    /// those keys for its other datasets too.
    fn sglang_range(&self, side: &str) -> Option<[i64; 2]> {
        if !self.0["dataset_name"].as_str()?.starts_with("random") {
            return None;
        }
        let longest = self.positive(&format!("random_{side}_len"))?;
        let shortest = longest * self.number("random_range_ratio")?;
        Some([shortest.max(1.0) as i64, longest as i64])
    }
}
