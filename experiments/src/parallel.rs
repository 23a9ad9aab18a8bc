//! Work on several threads.

use std::sync::OnceLock;

use rayon::prelude::*;

use crate::supervision::Supervisor;

/// The result of `work` for each item, in order. Items differ greatly in cost, so a thread takes one at a time.
pub(crate) fn map<T: Sync, R: Send + Sync>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let results: Vec<OnceLock<R>> = items.iter().map(|_| OnceLock::new()).collect();
    for_each_index(items.len(), &|index| {
        results[index].get_or_init(|| work(&items[index]));
    });
    results
        .into_iter()
        .filter_map(OnceLock::into_inner)
        .collect()
}

/// Not generic, so that rayon's machinery is compiled once and not for every caller.
fn for_each_index(count: usize, work: &(dyn Fn(usize) + Sync)) {
    let Some(supervisor) = Supervisor::current() else {
        return on_current_pool(count, work);
    };
    let supervised = |index| supervisor.enter(|| work(index));
    match supervisor.pool() {
        Some(pool) => pool.install(|| on_current_pool(count, &supervised)),
        None => (0..count).for_each(supervised),
    }
}

fn on_current_pool(count: usize, work: &(dyn Fn(usize) + Sync)) {
    (0..count).into_par_iter().with_max_len(1).for_each(work);
}
