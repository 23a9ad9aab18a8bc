//! Plays a workload on the real engine, in real time.

use std::time::{Duration, Instant};

use twinfer_scheduler::{Arrival, Arrivals, BlockHash, Emitted, Observer, RequestRecord, StepRecord};

use crate::{Engine, Progress, Result, Submission};

/// Tells the clients, too, when a request ends.
struct Both<'a>(&'a mut dyn Arrivals, &'a mut dyn Observer);

impl Observer for Both<'_> {
    fn step(&mut self, step: &StepRecord) {
        self.1.step(step);
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        self.1.tokens(emitted);
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.0.one_ended(record.end);
        self.1.ended(record);
    }
}

impl Engine {
    /// Serves `arrivals` on a fresh engine, from time zero until every request has ended. Prompts are made-up tokens that agree
    /// where the workload says that they share a prefix, and each request stops at its length whatever it generates.
    pub fn play(&mut self, arrivals: &mut dyn Arrivals, observer: &mut dyn Observer) -> Result<()> {
        let mut both = Both(arrivals, observer);
        self.runner.commit_pool()?;
        self.started = Instant::now();
        loop {
            while let Some(arrival) = both.0.take(self.now()) {
                self.submit(self.made_up(arrival));
            }
            if let Progress::Idle(until) = self.step(&mut both)? {
                let Some(wake) = until.into_iter().chain(both.0.next_time()).min() else { return Ok(()) };
                std::thread::sleep(Duration::from_nanos((wake - self.now()).0));
            }
        }
    }

    fn made_up(&self, Arrival { request, output_len, prefix, .. }: Arrival) -> Submission {
        let token = |position: u32| {
            let piece = prefix.as_ref().and_then(|prefix| prefix.piece_at(position));
            let stream = piece.map_or(BlockHash(1).then(request.id.0), |piece| BlockHash(2).then(piece));
            (stream.then(position.into()).0 % self.runner().shard.model.vocab as u64) as u32
        };
        // A longer prompt is refused all the same.
        let prompt = (0..request.prompt_len.min(self.runner().config.max_model_len)).map(token).collect();
        let stop_after = Some(output_len).filter(|&length| length < request.max_tokens);
        Submission {
            priority: request.priority,
            stop_after,
            ..Submission::new(request.id, request.arrival, prompt, request.max_tokens)
        }
    }
}
