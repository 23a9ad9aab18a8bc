//! How ranks that each have a part of the logits agree on a token.
//!
//! A greedy token needs only each rank's best logit and its column, so a pass ends with the ranks' own parts. The
//! whole rows are gathered only when they are needed, which they are on every rank alike.

use std::ops::Range;

use twinfer_model::backend::{
    AllReduce, Argmax, Backend, BestLogit, Buffer, Call, ExtendedCall, Result, View,
};
use twinfer_model::{Dtype, Shard};

/// One rank's buffers for the exchange. A rank has zeros outside its own columns, so a sum gathers.
pub(crate) struct LogitExchange {
    rank: usize,
    /// The tokens of each rank.
    vocabularies: Vec<Range<usize>>,
    /// What a pass leaves.
    partial_logits: View,
    logits: View,
    /// A row has a best logit and its column for each rank.
    own_candidates: View,
    all_candidates: View,
    /// A token for each row.
    best: Buffer,
}

/// The winner of a row of logits.
#[derive(Clone, Copy)]
pub(crate) struct BestToken {
    pub(crate) id: u32,
    /// Minus infinity if the row has only NaN.
    pub(crate) logit: f32,
}

impl LogitExchange {
    /// For up to `max_rows` rows of logits.
    pub(crate) fn new(
        backend: &mut dyn Backend,
        shard: &Shard,
        rank: usize,
        [partial_logits, logits]: [View; 2],
        max_rows: usize,
    ) -> Result<Self> {
        let width = shard.ranks * BestLogit::WIDTH;
        let bytes = max_rows * width * size_of::<f32>();
        Ok(Self {
            rank,
            vocabularies: (0..shard.ranks)
                .map(|rank| shard.vocabulary_of(rank))
                .collect(),
            partial_logits,
            logits,
            own_candidates: View::new(backend.alloc(bytes)?, Dtype::F32, width),
            all_candidates: View::new(backend.alloc(bytes)?, Dtype::F32, width),
            best: backend.alloc(max_rows * size_of::<u32>())?,
        })
    }

    /// Waits for the latest pass, and returns the best token of each of its first `rows` rows.
    pub(crate) fn best_tokens(
        &self,
        backend: &mut dyn Backend,
        rows: usize,
    ) -> Result<Vec<BestToken>> {
        let own = &self.vocabularies[self.rank];
        let best_logit = BestLogit::new(
            self.partial_logits.columns(own.start, own.len()),
            self.own_candidates
                .columns(self.rank * BestLogit::WIDTH, BestLogit::WIDTH),
            self.best,
            rows,
        )?;
        backend.run_extended(&ExtendedCall::BestLogit(best_logit))?;
        backend.run(&[self.gather_candidates(rows)])?;

        let View { buffer, width, .. } = self.all_candidates;
        let mut candidates = vec![0.0f32; rows * width];
        backend.read(buffer, 0, bytemuck::cast_slice_mut(&mut candidates))?;
        let tokens = candidates
            .chunks(width)
            .map(|row| best_token(row, &self.vocabularies));
        Ok(tokens.collect())
    }

    /// The call that gives every rank the best logits of all, for the first `rows` rows.
    pub(crate) fn gather_candidates(&self, rows: usize) -> Call {
        self.sum(self.own_candidates, self.all_candidates, rows)
    }

    /// The call that gives every rank the whole of the first `rows` rows.
    pub(crate) fn gather_logits(&self, rows: usize) -> Call {
        self.sum(self.partial_logits, self.logits, rows)
    }

    /// The call that finds the best tokens among gathered logits, as the step that the simulator prices does.
    pub(crate) fn argmax_of_gathered(&self, rows: usize) -> Call {
        Call::Argmax(Argmax {
            logits: self.logits,
            out: self.best,
            rows,
        })
    }

    fn sum(&self, x: View, out: View, rows: usize) -> Call {
        Call::AllReduce(AllReduce {
            x,
            out,
            rows,
            ranks: self.vocabularies.len(),
        })
    }
}

/// Earlier ranks have lower tokens, so they win a tie.
fn best_token(candidates: &[f32], vocabularies: &[Range<usize>]) -> BestToken {
    let (candidates, _) = candidates.as_chunks();
    let mut best = BestToken {
        id: 0,
        logit: f32::NEG_INFINITY,
    };
    for (&[logit, column], vocabulary) in candidates.iter().zip(vocabularies) {
        if logit > best.logit {
            let id = vocabulary.start as u32 + column as u32;
            best = BestToken { id, logit };
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use std::thread;

    use twinfer_kernels_cpu::{Cpu, Reference};
    use twinfer_model::{Bytes, EngineSettings, ModelSpec, Preset};

    use super::*;

    const RANKS: usize = 4;

    fn tokens_on_rank(
        backend: &mut dyn Backend,
        shard: &Shard,
        rank: usize,
        rows: &[Vec<f32>],
    ) -> Vec<u32> {
        let own = shard.vocabulary_of(rank);
        let mut partial = Vec::new();
        for row in rows {
            let mut masked = vec![0.0; row.len()];
            masked[own.clone()].copy_from_slice(&row[own.clone()]);
            partial.extend(masked);
        }
        let views = [(); 2].map(|()| {
            let buffer = backend.upload(bytemuck::cast_slice(&partial)).unwrap();
            View::new(buffer, Dtype::F32, shard.model.vocab)
        });
        let exchange = LogitExchange::new(backend, shard, rank, views, rows.len()).unwrap();
        let best = exchange.best_tokens(backend, rows.len()).unwrap();
        best.iter().map(|token| token.id).collect()
    }

    #[test]
    fn the_lowest_token_wins_a_tie_and_nan_never_wins() {
        let model = ModelSpec::preset("qwen3.5-397b-a17b", None).unwrap();
        let mut settings = EngineSettings::defaults(Preset::Vllm, &model, Bytes(0));
        settings.tensor_parallel_size = RANKS as u32;
        let shard = &Shard::new(&model, &settings).unwrap();
        let start = |rank| shard.vocabulary_of(rank).start;
        let last = model.vocab - 1;
        let row = |fill: f32, others: &[(usize, f32)]| {
            let mut row = vec![fill; model.vocab];
            for &(token, logit) in others {
                row[token] = logit;
            }
            row
        };
        let rows = &[
            row(
                -2.0,
                &[(start(1) + 5, -1.0), (start(1) + 9, -1.0), (start(3), -1.0)],
            ),
            row(f32::NAN, &[(start(2) + 1, -7.0)]),
            row(f32::NAN, &[]),
            row(1.0, &[(0, f32::NAN), (last, f32::INFINITY)]),
        ];
        let expected = [start(1) + 5, start(2) + 1, 0, last].map(|token| token as u32);

        let open = |rank: usize| -> Box<dyn Backend> {
            if rank.is_multiple_of(2) {
                Box::new(Cpu::new(Dtype::F32).unwrap())
            } else {
                Box::new(Reference::default())
            }
        };
        thread::scope(|scope| {
            let backends = crate::connect((0..RANKS).map(open).collect());
            for (rank, mut backend) in backends.into_iter().enumerate() {
                scope.spawn(move || {
                    assert_eq!(tokens_on_rank(&mut *backend, shard, rank, rows), expected)
                });
            }
        });
    }
}
