//! Chooses among a kernel's sizes by timing them on the device, once, and keeps the choice in the user's cache folder.

use std::collections::HashMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use twinfer_model::backend::Result;

/// Every tuned kernel has this many sizes.
pub(crate) const CANDIDATES: usize = 3;
/// A size's time is its best of this many. The first round also compiles the kernels, and waits for earlier work.
const ROUNDS: usize = 3;
const RUNS_PER_ROUND: usize = 4;

/// How sizes are chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tuning {
    /// By timing them.
    Timed,
    /// By rule of thumb.
    Usual,
    /// Always the one with this index, from 0 to 2, to check it.
    Fixed(usize),
}

/// The sizes that a kernel can have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidates {
    pub(crate) sizes: [usize; CANDIDATES],
    /// The one that [`Tuning::Usual`] takes.
    pub(crate) usual: usize,
}

pub(crate) struct Tuner {
    pub(crate) tuning: Tuning,
    /// Each timed choice is a file here, named by the hash of its key.
    pub(crate) folder: PathBuf,
    /// The timed choices that this process has used, by the same hash.
    chosen: Mutex<HashMap<u64, usize>>,
}

impl Tuner {
    pub(crate) fn new() -> Self {
        let user_cache = dirs::cache_dir().unwrap_or_else(|| ".cache".into());
        Self {
            tuning: Tuning::Timed,
            folder: user_cache.join("twinfer/tuning"),
            chosen: Mutex::default(),
        }
    }

    /// The size for the work and the device that `key` stands for. `run` starts that work with one size, and `wait`
    /// waits for it.
    pub(crate) fn choose(
        &self,
        key: impl Hash,
        candidates: Candidates,
        run: impl Fn(usize) -> Result<()>,
        wait: impl Fn() -> Result<()>,
    ) -> Result<usize> {
        let sizes = candidates.sizes;
        match self.tuning {
            Tuning::Timed => {}
            Tuning::Usual => return Ok(candidates.usual),
            Tuning::Fixed(index) => return Ok(sizes[index]),
        }
        let mut hasher = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), sizes, key).hash(&mut hasher);
        let hash = hasher.finish();
        if let Some(&size) = self.chosen.lock().expect("no holder panics").get(&hash) {
            return Ok(size);
        }
        let size = match self.read_choice(hash) {
            Some(size) if sizes.contains(&size) => size,
            _ => {
                let size = fastest(sizes, run, wait)?;
                self.write_choice(hash, size);
                size
            }
        };
        let mut chosen = self.chosen.lock().expect("no holder panics");
        chosen.insert(hash, size);
        Ok(size)
    }

    fn file(&self, hash: u64) -> PathBuf {
        self.folder.join(format!("{hash:016x}"))
    }

    fn read_choice(&self, hash: u64) -> Option<usize> {
        fs::read_to_string(self.file(hash)).ok()?.parse().ok()
    }

    /// A failure is no error, since it only makes the next process time the sizes again.
    fn write_choice(&self, hash: u64, size: usize) {
        let written = fs::create_dir_all(&self.folder)
            .and_then(|()| fs::write(self.file(hash), size.to_string()));
        if let Err(error) = written {
            tracing::debug!(%error, "cannot keep a tuned size in {}", self.folder.display());
        }
    }
}

fn fastest(
    sizes: [usize; CANDIDATES],
    run: impl Fn(usize) -> Result<()>,
    wait: impl Fn() -> Result<()>,
) -> Result<usize> {
    let mut best_size = sizes[0];
    let mut best_time = Duration::MAX;
    for size in sizes.repeat(ROUNDS) {
        let start = Instant::now();
        for _ in 0..RUNS_PER_ROUND {
            run(size)?;
        }
        wait()?;
        let time = start.elapsed();
        if time < best_time {
            best_size = size;
            best_time = time;
        }
    }
    tracing::debug!(?sizes, best_size, "timed a kernel's sizes");
    Ok(best_size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fastest_size_is_chosen_and_another_process_need_not_time_it() {
        let folder = tempfile::tempdir().unwrap();
        let tuner = || Tuner {
            folder: folder.path().into(),
            ..Tuner::new()
        };
        let candidates = Candidates {
            sizes: [8, 16, 32],
            usual: 32,
        };
        let run = |size| {
            if size != 16 {
                std::thread::sleep(Duration::from_millis(10));
            }
            Ok(())
        };
        let timed = tuner().choose("gemm", candidates, run, || Ok(()));
        assert_eq!(timed.unwrap(), 16);
        let kept = tuner().choose("gemm", candidates, |_| panic!("timed again"), || Ok(()));
        assert_eq!(kept.unwrap(), 16);
    }
}
