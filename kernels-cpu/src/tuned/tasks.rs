//! Spreading a kernel over threads.

use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;
use twinfer_kernels_reference::arena::Arena;
use twinfer_model::backend::View;

/// About how many numbers a thread must handle to be worth waking.
const MIN_THREAD_WORK: usize = 1 << 14;

/// Runs `count` tasks that each handle about `numbers`.
pub(super) fn spread(count: usize, numbers: usize, task: impl Fn(usize) + Sync + Send) {
    tasks(count, numbers).for_each(task);
}

/// The same, for tasks that have results.
pub(super) fn spread_and_collect<R: Send>(
    count: usize,
    numbers: usize,
    task: impl Fn(usize) -> R + Sync + Send,
) -> Vec<R> {
    tasks(count, numbers).map(task).collect()
}

fn tasks(count: usize, numbers: usize) -> impl IndexedParallelIterator<Item = usize> {
    let per_thread = MIN_THREAD_WORK.div_ceil(numbers.max(1));
    (0..count).into_par_iter().with_min_len(per_thread)
}

#[inline(always)]
pub(super) fn row_of(arena: &Arena, view: View, row: usize) -> &[f32] {
    &arena.get(view.buffer)[view.row(row)]
}

/// Runs a task for each row of `out`, with the row's index and its numbers.
pub(super) fn each_row(
    arena: &mut Arena,
    out: View,
    rows: usize,
    task: impl Fn(&Arena, usize, &mut [f32]) + Sync,
) {
    arena.writing([out.buffer], |arena, [memory]| {
        let memory = SharedSlice::new(memory);
        spread(rows, out.width, |row| {
            // SAFETY: a task has one row.
            let out = unsafe { memory.part(out.row(row)) };
            task(arena, row, out);
        });
    });
}

/// A buffer of which each task uses parts of its own.
pub(super) struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the numbers only through `part` and `view`, whose callers keep writes apart from all else.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T: bytemuck::Pod> SharedSlice<'a, T> {
    pub(super) fn new<U: bytemuck::Pod>(buffer: &'a mut [U]) -> Self {
        let buffer: &mut [T] = bytemuck::cast_slice_mut(buffer);
        Self {
            start: buffer.as_mut_ptr(),
            len: buffer.len(),
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// Nothing else uses any of `range` while the part lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub(super) unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies in the buffer, and the caller keeps it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// Nothing writes to any of `range` while the view lives.
    #[inline(always)]
    pub(super) unsafe fn view(&self, range: Range<usize>) -> &[T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies in the buffer, and does not change.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}
