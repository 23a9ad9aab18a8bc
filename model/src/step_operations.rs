//! The operations of a shard's steps, as users ask for them. All come from the [layer descriptions](crate::layers).

use twinfer_scheduler::StepShape;

use crate::layers::{self, BlockCounts, BlockRole, OpTable, TokenCounts};
use crate::{Op, Operation, Shard};

impl Shard {
    /// Every operation of a step's pass through the model, with how often it is called. Prefills and decodes share one
    /// pass: only attention and the delta rule tell them apart. The other data-parallel ranks are taken to have a step
    /// like it.
    ///
    /// A step with drafts also runs [`Shard::draft_step_operations`], and one with images [`Shard::encoder_operations`].
    pub fn step_operations(&self, shape: &StepShape) -> Vec<(Operation, usize)> {
        OpTable::of_trunk(self).all(shape)
    }

    /// The same as [`Op`]s. Latent attention has none, and gives [the nearest](Operation::nearest_op).
    pub fn operations(&self, shape: &StepShape) -> Vec<(Op, usize)> {
        nearest_ops(self.step_operations(shape))
    }

    /// The [operations](Shard::step_operations) of one pass through the MTP head; none if the model has no such head.
    pub fn draft_step_operations(&self, shape: &StepShape) -> Vec<(Operation, usize)> {
        if self.model.mtp_layers == 0 {
            return Vec::new();
        }
        OpTable::of_drafter(self).all(shape)
    }

    /// The same as [`Op`]s.
    pub fn draft_operations(&self, shape: &StepShape) -> Vec<(Op, usize)> {
        nearest_ops(self.draft_step_operations(shape))
    }

    /// The vision tower on images of so many tokens each.
    pub fn encoder_operations(&self, images: &[u32], emit: &mut impl FnMut(Op, usize)) {
        if let Some(tower) = self.model.vision
            && self.is_first
            && !images.is_empty()
        {
            layers::tower_operations(tower, self, images, emit);
        }
    }

    /// The operations that depend only on how many tokens there are, but for the experts'.
    #[deprecated(note = "use `operations`")]
    pub fn token_operations(&self, tokens: u32, emit: &mut impl FnMut(Op, usize)) {
        let mut table = OpTable::of_trunk(self);
        table.remove_experts();
        table.by_tokens(on_one_rank(tokens), &mut as_ops(emit));
    }

    /// The shared expert and its gate.
    #[deprecated(note = "use `operations`")]
    pub fn shared_expert_operations(&self, tokens: u32, emit: &mut impl FnMut(Op, usize)) {
        OpTable::of_trunk(self).shared_expert(on_one_rank(tokens), emit);
    }

    /// The routed experts, when the busiest data-parallel rank has `most` tokens and all together have `tokens`.
    #[deprecated(note = "use `operations`")]
    pub fn expert_operations(&self, most: u32, tokens: u32, emit: &mut impl FnMut(Op, usize)) {
        let mut table = OpTable::of_trunk(self);
        table.keep_only_experts();
        let tokens = TokenCounts {
            busiest: most,
            all: tokens,
        };
        table.by_tokens(tokens, &mut as_ops(emit));
    }

    /// What a pass of the MTP head does before it runs as a [model of its own](Shard::drafter): it joins each token's
    /// embedding to the hidden state before it.
    #[deprecated(note = "use `draft_operations`")]
    pub fn joining_operations(&self, tokens: u32, emit: &mut impl FnMut(Op, usize)) {
        self.drafter_part(BlockRole::MtpInput)
            .by_tokens(on_one_rank(tokens), &mut as_ops(emit));
    }

    /// The operations over GDN states, which do not depend on contexts.
    #[deprecated(note = "use `operations`")]
    pub fn gdn_operations(&self, shape: &StepShape, emit: &mut impl FnMut(Op, usize)) {
        let modules = layers::trunk(self, 0).into_iter();
        let gdn = modules.filter(|module| module.block.role == BlockRole::Gdn);
        OpTable::new(self.clone(), BlockCounts::of(gdn))
            .by_sequences(shape, &mut |op, calls| emit(op.nearest_op(), calls));
    }

    /// Attention over each request's own context, in `layers` layers.
    #[deprecated(note = "use `operations`")]
    pub fn attention_operations(
        &self,
        shape: &StepShape,
        layers: usize,
        emit: &mut impl FnMut(Op, usize),
    ) {
        // The MTP head has exactly one attention layer, like those of the trunk.
        self.drafter_part(BlockRole::Attention)
            .by_sequences(shape, &mut |op, calls| {
                emit(op.nearest_op(), calls * layers)
            });
    }

    /// From the last hidden states to tokens, for `samples` positions.
    #[deprecated(note = "use `operations`")]
    pub fn head_operations(&self, samples: u32, emit: &mut impl FnMut(Op, usize)) {
        OpTable::of_trunk(self).by_samples(samples, emit);
    }

    fn drafter_part(&self, role: BlockRole) -> OpTable {
        let modules = layers::drafter(self, 0).into_iter();
        let part = modules.filter(|module| module.block.role == role);
        OpTable::new(self.clone(), BlockCounts::of(part))
    }
}

fn as_ops(emit: &mut impl FnMut(Op, usize)) -> impl FnMut(Operation, usize) {
    |operation, calls| emit(operation.nearest_op(), calls)
}

fn on_one_rank(tokens: u32) -> TokenCounts {
    TokenCounts {
        busiest: tokens,
        all: tokens,
    }
}

fn nearest_ops(operations: Vec<(Operation, usize)>) -> Vec<(Op, usize)> {
    let nearest = |(operation, calls): (Operation, usize)| (operation.nearest_op(), calls);
    operations.into_iter().map(nearest).collect()
}
