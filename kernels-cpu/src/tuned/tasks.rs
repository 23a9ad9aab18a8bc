//! Spreading a kernel over threads.

use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

/// About how many numbers a thread must handle to be worth waking.
const WORTHWHILE: usize = 1 << 14;

/// Runs `count` tasks that each handle about `numbers`.
pub(super) fn spread(count: usize, numbers: usize, task: impl Fn(usize) + Sync + Send) {
    (0..count)
        .into_par_iter()
        .with_min_len(WORTHWHILE.div_ceil(numbers.max(1)))
        .for_each(task);
}

/// A buffer of which each task uses parts of its own.
pub(super) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the numbers only through `part`, whose callers keep their parts apart.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T: bytemuck::Pod> Shared<'a, T> {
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
