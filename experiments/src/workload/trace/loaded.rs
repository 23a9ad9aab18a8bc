//! A trace that is ready to be played.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::sync::Arc;

use super::classes::unify_spellings;
use super::conversations::{add_histories, fill_in_times, find_parents};
use super::limits::{check_histories, check_turns};
use super::public::check_downloaded;
use super::rows::{Dialect, FileRows, Link};
use super::units::{attach_hash_ids, convert_times};
use super::{csv, json};
use crate::error::{Error, Result};
use crate::input::{Inputs, MAX_DATA_MIB};
use crate::scenario::{MAX_REQUESTS, WorkloadSettings};
use crate::workload::request::{Bookmark, UnsentRequest};

#[derive(Clone, Debug)]
pub(in crate::workload) struct Trace {
    /// In order of time. There is at least one.
    pub(super) rows: Vec<UnsentRequest>,
    /// For each row that others wait for, those rows.
    pub(super) next_turns: HashMap<usize, Vec<usize>>,
    /// The rows that wait for another.
    pub(super) later_turns: HashSet<usize>,
    fingerprint: u64,
}

impl Trace {
    pub(in crate::workload) fn read(
        path: &Path,
        settings: &WorkloadSettings,
        inputs: &Inputs,
    ) -> Result<Arc<Self>> {
        let class_names = Vec::from_iter(settings.classes.iter().map(|class| &class.name));
        let units = (
            settings.trace_block_size,
            settings.trace_time_unit,
            settings.trace_input,
        );
        let key = (
            path,
            class_names,
            units,
            settings.prediction_error.is_some(),
        );
        inputs.loaded(key, || Ok(Arc::new(Self::load(path, settings, inputs)?)))
    }

    fn load(path: &Path, settings: &WorkloadSettings, inputs: &Inputs) -> Result<Self> {
        check_downloaded(path)?;
        let text = inputs.text(path, MAX_DATA_MIB)?;
        let fingerprint = BuildHasherDefault::<DefaultHasher>::new().hash_one(&text);
        let mut rows = parse(&text)?;
        drop(text);
        if rows.requests.is_empty() {
            return Err(Error::malformed("it has no requests; add a row"));
        }
        if rows.requests.len() as u64 > MAX_REQUESTS {
            let problem = format!("it has over {MAX_REQUESTS} requests; split it");
            return Err(Error::malformed(problem));
        }
        tracing::info!(
            "read {} requests from {}",
            rows.requests.len(),
            path.display()
        );

        unify_spellings(&mut rows.requests, &settings.classes);
        let mut details = rows.requests.iter().filter_map(|row| row.details.as_ref());
        if settings.prediction_error.is_some()
            && details.any(|row| row.predicted_output_len.is_some())
        {
            tracing::warn!(
                "the trace's predicted_output_len takes the place of prediction_error; remove it to use that"
            );
        }
        attach_hash_ids(&mut rows, settings.trace_block_size)?;
        fill_in_times(&mut rows);
        convert_times(&mut rows, settings.trace_time_unit);
        put_in_order_of_time(&mut rows);
        let parents = find_parents(&rows.links);
        check_turns(&rows, &parents)?;
        add_histories(&mut rows, &parents, settings.trace_input);
        check_histories(&rows)?;
        // An id by itself puts no row in a conversation.
        let named = rows
            .links
            .iter()
            .filter(|(_, link)| link.conversation.is_some() || link.parent.is_some());
        for row in named
            .map(|&(row, _)| row)
            .chain(parents.iter().map(|&(_, parent)| parent))
        {
            rows.requests[row].details_mut().bookmark = Some(Bookmark {
                entry: row as u32,
                turns_left: 0,
                exchange: 0,
            });
        }

        let mut next_turns: HashMap<usize, Vec<usize>> = HashMap::new();
        for &(row, parent) in &parents {
            next_turns.entry(parent).or_default().push(row);
        }
        Ok(Self {
            rows: rows.requests,
            next_turns,
            later_turns: parents.iter().map(|&(row, _)| row).collect(),
            fingerprint,
        })
    }

    /// Those within `num_prompts`. Without conversations, every other count is one of rows too.
    pub(in crate::workload) fn played_rows(&self, settings: &WorkloadSettings) -> &[UnsentRequest] {
        let mut count = settings.stated_requests();
        if !self.has_conversations() {
            count = count.or(settings.stated_conversations());
        }
        &self.rows[..self.rows.len().min(count.unwrap_or(MAX_REQUESTS) as usize)]
    }

    pub(in crate::workload) fn has_conversations(&self) -> bool {
        !self.later_turns.is_empty()
    }

    pub(in crate::workload) fn has_images(&self) -> bool {
        self.rows.iter().any(|row| row.images().is_some())
    }

    pub(in crate::workload) fn has_class(&self, name: &str) -> bool {
        self.rows
            .iter()
            .filter_map(UnsentRequest::class)
            .any(|class| &**class == name)
    }

    /// A hash of its file.
    pub(in crate::workload) fn fingerprint(&self) -> u64 {
        self.fingerprint
    }
}

fn parse(text: &str) -> Result<FileRows> {
    match text.trim_start().chars().next() {
        Some('{') => json::read_lines(text),
        Some('[') => json::read_array(text),
        _ => csv::read(text),
    }
}

/// Rows of the same time go by their turn, come after their parent, and else keep their order. The first comes at zero,
/// unless the file is a run's own.
fn put_in_order_of_time(rows: &mut FileRows) {
    if rows.links.is_empty() {
        rows.requests.sort_by(|a, b| a.due_s.total_cmp(&b.due_s));
    } else {
        sort_with_links(rows);
    }
    let first_s = rows.requests[0].due_s;
    if rows.dialect != Dialect::OwnRun || first_s < 0.0 {
        for request in &mut rows.requests {
            request.due_s -= first_s;
        }
    }
}

fn sort_with_links(rows: &mut FileRows) {
    let ancestors = count_ancestors_at_same_time(rows);
    let mut links: HashMap<_, _> = std::mem::take(&mut rows.links).into_iter().collect();
    let mut sorted = Vec::new();
    for (row, request) in std::mem::take(&mut rows.requests).into_iter().enumerate() {
        let link: Option<Link> = links.remove(&row);
        let turn = link.as_ref().and_then(|link| link.turn).unwrap_or(0);
        sorted.push((request, (turn, ancestors[row]), link));
    }
    sorted.sort_by(|a, b| a.0.due_s.total_cmp(&b.0.due_s).then(a.1.cmp(&b.1)));
    for (request, _, link) in sorted {
        rows.push(request, None, link);
    }
}

/// For each row.
fn count_ancestors_at_same_time(rows: &FileRows) -> Vec<usize> {
    /// Ends a cycle of parents.
    const MAX_COUNTED: usize = 1000;
    let ids = rows
        .links
        .iter()
        .filter_map(|(row, link)| Some((link.id.as_deref()?, *row)));
    let rows_by_id: HashMap<&str, usize> = ids.collect();
    let mut parents = vec![None; rows.requests.len()];
    for (row, link) in &rows.links {
        let parent = link
            .parent
            .as_deref()
            .and_then(|id| rows_by_id.get(id).copied());
        parents[*row] =
            parent.filter(|&parent| rows.requests[parent].due_s == rows.requests[*row].due_s);
    }
    let count = |&parent: &Option<usize>| {
        let ancestors = std::iter::successors(parent, |&row| parents[row]);
        ancestors.take(MAX_COUNTED).count()
    };
    parents.iter().map(count).collect()
}
