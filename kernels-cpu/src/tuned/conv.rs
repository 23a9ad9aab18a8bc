//! Gated DeltaNet's causal convolution. A task has one sequence and some channels.

use std::ops::Range;

use twinfer_kernels_reference::arena::Arena;
use twinfer_model::backend::{Conv, SequenceEntry, TableWords};

use super::kernels::CpuKernels;
use super::math::silu;
use super::simd::vectorized;
use super::tasks::{SharedSlice, row_of, spread};

/// Channels in a task.
const TASK_CHANNELS: usize = 512;
/// The products for each output, to size the tasks by. Models have four taps.
const USUAL_TAPS: usize = 4;

/// Some channels of one sequence.
struct ConvTask<'a> {
    call: &'a Conv,
    arena: &'a Arena,
    tables: TableWords<'a>,
    outputs: &'a SharedSlice<'a, f32>,
    pages: &'a SharedSlice<'a, u8>,
    sequence: SequenceEntry<'a>,
    first_channel: usize,
    channels: usize,
}

impl CpuKernels {
    pub(super) fn conv(&self, arena: &mut Arena, call: &Conv) {
        let &Conv {
            x,
            states,
            out,
            part,
            ..
        } = call;
        let tasks_per_sequence = x.width.div_ceil(TASK_CHANNELS);
        let sequences = part.sequences().len();
        let work = USUAL_TAPS * TASK_CHANNELS * part.rows().len() / sequences.max(1);
        arena.writing([out.buffer, states.buffer], |arena, [outputs, pages]| {
            let outputs = &SharedSlice::new(outputs);
            let pages = &SharedSlice::new(pages);
            let tables = arena.tables(&part.tables);
            spread(sequences * tasks_per_sequence, work, |task| {
                let first_channel = task % tasks_per_sequence * TASK_CHANNELS;
                let task = ConvTask {
                    call,
                    arena,
                    tables,
                    outputs,
                    pages,
                    sequence: tables.sequence(part.first_sequence + task / tasks_per_sequence),
                    first_channel,
                    channels: TASK_CHANNELS.min(x.width - first_channel),
                };
                let window = task.read_window();
                vectorized!(self.isa, task.convolve(&window))
            });
        });
    }
}

impl ConvTask<'_> {
    /// The inputs before the current one that the convolution sees.
    #[inline(always)]
    fn window_len(&self) -> usize {
        self.call.states.gdn.conv_kernel - 1
    }

    /// Where a page keeps the task's channels of the window's input `index`, counted from the oldest.
    #[inline(always)]
    fn stored(&self, page: usize, index: usize) -> Range<usize> {
        let states = &self.call.states;
        let number_bytes = states.window_dtype.width();
        let numbers_before = index * self.call.x.width + self.first_channel;
        let at = page * states.page_bytes + states.window_offset() + numbers_before * number_bytes;
        at..at + self.channels * number_bytes
    }

    /// The inputs before the sequence's first row.
    fn read_window(&self) -> Vec<f32> {
        let states = &self.call.states;
        let mut window = vec![0.0; self.window_len() * self.channels];
        if let Some(page) = self.sequence.read(states.group) {
            for (index, out) in window.chunks_mut(self.channels).enumerate() {
                // SAFETY: no other sequence saves to this page, and no other task of this one has these channels.
                let stored = unsafe { self.pages.view(self.stored(page, index)) };
                states.window_dtype.decode_into(stored, out);
            }
        }
        window
    }

    /// Input `index` of the window followed by the sequence's rows.
    #[inline(always)]
    fn input<'w>(&'w self, window: &'w [f32], index: usize) -> &'w [f32] {
        match index.checked_sub(self.window_len()) {
            Some(index) => {
                let x = self.call.x.columns(self.first_channel, self.channels);
                row_of(self.arena, x, self.sequence.rows.start + index)
            }
            None => &window[index * self.channels..][..self.channels],
        }
    }

    #[inline(always)]
    fn convolve(&self, window: &[f32]) {
        let Conv { x, states, .. } = self.call;
        let weights = &self.arena.get::<f32>(self.call.weight)[self.first_channel..];
        let out = self.call.out.columns(self.first_channel, self.channels);
        for (index, row) in self.sequence.rows.clone().enumerate() {
            // SAFETY: no other task has both this row and these channels.
            let out = unsafe { self.outputs.part(out.row(row)) };
            out.fill(0.0);
            for tap in 0..states.gdn.conv_kernel {
                let inputs = self.input(window, index + tap);
                for ((out, input), weight) in
                    out.iter_mut().zip(inputs).zip(&weights[tap * x.width..])
                {
                    *out += input * weight;
                }
            }
            for out in out {
                *out = silu(*out);
            }
            if let Some(page) = self.tables.save(row, states.group) {
                for kept in 0..self.window_len() {
                    // SAFETY: no other sequence uses this page, and no other task of this one has these channels.
                    let stored = unsafe { self.pages.part(self.stored(page, kept)) };
                    states
                        .window_dtype
                        .encode_into(self.input(window, index + 1 + kept), stored);
                }
            }
        }
    }
}
