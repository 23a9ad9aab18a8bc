//! Chooses among a kernel's sizes by timing them on the device, once, and keeps the choice in the user's cache folder.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use cubecl::prelude::*;
use twinfer_model::backend::Result;

use crate::backend::{Cube, fault};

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

impl<R: Runtime> Cube<R> {
    /// The size for the work that `key` stands for. `run` does it with one, and may be called any number of times.
    pub(crate) fn tuned(
        &self,
        key: impl Hash,
        sizes: [usize; 3],
        usual: usize,
        run: impl Fn(usize) -> Result<()>,
    ) -> Result<usize> {
        match self.tuning {
            Tuning::Timed => {}
            Tuning::Usual => return Ok(usual),
            Tuning::Fixed(index) => return Ok(sizes[index]),
        }
        let mut hasher = DefaultHasher::new();
        (
            env!("CARGO_PKG_VERSION"),
            &self.info.device,
            self.tensor_cores,
            sizes,
            key,
        )
            .hash(&mut hasher);
        let key = hasher.finish();
        if let Some(&size) = self.chosen.lock().expect("no holder panics").get(&key) {
            return Ok(size);
        }
        let file = self.tuning_folder.join(format!("{key:016x}"));
        let kept = fs::read_to_string(&file)
            .ok()
            .and_then(|text| text.parse().ok())
            .filter(|size| sizes.contains(size));
        let size = kept.map_or_else(|| self.fastest(sizes, run), Ok)?;
        if kept.is_none() {
            // If it cannot be kept, the next process times it again.
            let _ = fs::create_dir_all(&self.tuning_folder)
                .and_then(|()| fs::write(file, size.to_string()));
        }
        self.chosen
            .lock()
            .expect("no holder panics")
            .insert(key, size);
        Ok(size)
    }

    /// The first round also compiles the kernels, and waits for earlier work.
    fn fastest(&self, sizes: [usize; 3], run: impl Fn(usize) -> Result<()>) -> Result<usize> {
        let mut best = (Duration::MAX, sizes[0]);
        for size in sizes.repeat(3) {
            let start = Instant::now();
            (0..4).try_for_each(|_| run(size))?;
            cubecl::future::block_on(self.client.sync()).map_err(fault)?;
            best = best.min((start.elapsed(), size));
        }
        Ok(best.1)
    }
}
