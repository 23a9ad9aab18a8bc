//! Plays a workload on the real engine, in real time.

use std::time::Instant;

use twinfer_model::Vision;
use twinfer_scheduler::{
    Arrival, Arrivals, BlockHash, Emitted, Image, Observer, RequestRecord, StepRecord,
    TransferRecord,
};

use crate::{Engine, Picture, Result, Submission};

/// Tells the clients, too, when a request ends.
struct Both<'a>(&'a mut dyn Arrivals, &'a mut dyn Observer);

impl Observer for Both<'_> {
    fn step(&mut self, step: &StepRecord) {
        self.1.step(step);
    }

    fn tokens(&mut self, emitted: &[Emitted]) {
        self.1.tokens(emitted);
    }

    fn transfer(&mut self, transfer: &TransferRecord) {
        self.1.transfer(transfer);
    }

    fn ended(&mut self, record: &RequestRecord) {
        self.0.one_ended(record.end);
        self.1.ended(record);
    }
}

impl Engine {
    /// Serves `arrivals` on a fresh engine, from time zero until every request has ended. Each request stops at its
    /// length, whatever it generates.
    pub fn play(&mut self, arrivals: &mut dyn Arrivals, observer: &mut dyn Observer) -> Result<()> {
        let mut both = Both(arrivals, observer);
        let last = self.cluster().workers() - 1;
        // A longer prompt is refused all the same.
        let longest = self.cluster().scheduler(last).config().max_model_len;
        self.started = Instant::now();
        while both.0.next_time().is_some() || !self.is_idle() {
            while let Some(mut arrival) = both.0.take(self.now()) {
                arrival.request.prompt_len = arrival.request.prompt_len.min(longest);
                self.submit(Submission::made_up(
                    &arrival,
                    self.model.vocab,
                    self.model.vision,
                ));
            }
            self.advance(both.0.next_time(), &mut both)?;
        }
        Ok(())
    }
}

/// Noise that is as near square as its tokens allow, and the same wherever the image is.
fn made_up_picture(tower: &Vision, image: &Image) -> Picture {
    let down = (1..=image.tokens.isqrt())
        .rfind(|&down| image.tokens.is_multiple_of(down))
        .unwrap_or(1);
    let size =
        [image.tokens / down, down].map(|tokens| tokens * (tower.patch * tower.merge) as u32);
    let bytes = (0..3 * u64::from(size[0]) * u64::from(size[1]) / 8 + 1)
        .flat_map(|word| image.hash.then(word).0.to_le_bytes());
    let frame: Vec<u8> = bytes
        .take(3 * size[0] as usize * size[1] as usize)
        .collect();
    let picture = Picture::new(
        tower,
        image.start,
        size,
        vec![frame; image.frames.max(1) as usize],
    );
    if image.frames > 0 {
        picture.of_video()
    } else {
        picture
    }
}

impl Submission {
    /// A workload's request, with made-up tokens that agree where it shares a prefix, and made-up pictures.
    pub fn made_up(
        Arrival {
            request,
            output_len,
            prefix,
            ..
        }: &Arrival,
        vocab: usize,
        tower: Option<Vision>,
    ) -> Self {
        let token = |position: u32| {
            let piece = prefix.as_ref().and_then(|prefix| prefix.piece_at(position));
            let stream = piece.map_or(BlockHash(1).then(request.id.0), |piece| {
                BlockHash(2).then(piece)
            });
            (stream.then(position.into()).0 % vocab as u64) as u32
        };
        let images = request.images.iter().flat_map(|images| images.iter());
        Self {
            priority: request.priority,
            stop_after: Some(*output_len).filter(|&length| length < request.max_tokens),
            pictures: images
                .filter_map(|image| Some(made_up_picture(tower.as_ref()?, image)))
                .collect(),
            ..Self::new(
                request.id,
                request.arrival,
                (0..request.prompt_len).map(token).collect(),
                request.max_tokens,
            )
        }
    }
}
