//! Lends Rust's borrows to Python for one call.
//!
//! A view holds no pointer. It has a [`Lease`], and the borrow is in a scoped thread-local, so the compiler itself
//! rules out a read of stale memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use scoped_tls_hkt::scoped_thread_local;
use twinfer::{Rebalance, Step, StepCost, Workers};

use crate::errors::{ViewError, from_python};

scoped_thread_local!(static mut INNERMOST: for<'a> &'a mut (dyn AnyLoan + 'a));

/// Whether the call that a view was made for is still going on.
#[derive(Clone)]
pub(crate) struct Lease(Arc<AtomicBool>);

/// What a call has been given.
pub(crate) enum Borrow<'a, 'b> {
    StepToRead(&'a Step<'b>),
    StepToBuild(&'a mut Step<'b>),
    Workers(&'a Workers),
    Rebalance(&'a mut Rebalance<'b>),
    StepCost(&'a mut dyn StepCost),
}

struct Loan<'a, 'b> {
    lease: Lease,
    borrow: Borrow<'a, 'b>,
}

/// A [`Loan`] without its lifetimes, which a thread-local cannot name.
trait AnyLoan {
    fn visit(&mut self, visitor: &mut dyn FnMut(&Lease, &mut Borrow));
}

impl AnyLoan for Loan<'_, '_> {
    fn visit(&mut self, visitor: &mut dyn FnMut(&Lease, &mut Borrow)) {
        visitor(&self.lease, &mut self.borrow);
    }
}

struct EndOnDrop(Lease);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.0.store(false, Ordering::Relaxed);
    }
}

/// For a `call` whose views have copies of all that they show.
pub(crate) fn lease<T>(call: impl FnOnce(&Lease) -> T) -> T {
    let guard = EndOnDrop(Lease(Arc::new(AtomicBool::new(true))));
    call(&guard.0)
}

/// For a `call` whose views [reach](Lease::reach) for `borrow`.
pub(crate) fn lend<T>(borrow: Borrow, call: impl FnOnce(&Lease) -> T) -> T {
    lease(|lease| {
        let mut loan = Loan {
            lease: lease.clone(),
            borrow,
        };
        INNERMOST.set(&mut loan, || call(lease))
    })
}

impl Lease {
    /// Fails once the call has returned.
    pub(crate) fn check(&self) -> PyResult<()> {
        if self.0.load(Ordering::Relaxed) {
            return Ok(());
        }
        Err(ViewError::new_err(
            "this view is valid only during the call that it was given to, and that has returned; \
             keep what you need of it, such as request.id",
        ))
    }

    /// What `action` gives for the borrow. `None` on another thread, and within one of the view's own moves.
    pub(crate) fn try_reach<T>(&self, action: impl FnOnce(&mut Borrow) -> T) -> Option<T> {
        if !INNERMOST.is_set() {
            return None;
        }
        let mut action = Some(action);
        let mut result = None;
        INNERMOST.with(|loan| {
            loan.visit(&mut |lease, borrow| {
                if Arc::ptr_eq(&lease.0, &self.0) {
                    result = action.take().map(|action| action(borrow));
                }
            });
        });
        result
    }

    /// The same, or the reason why the borrow is out of reach.
    pub(crate) fn reach<T>(&self, action: impl FnOnce(&mut Borrow) -> PyResult<T>) -> PyResult<T> {
        self.check()?;
        from_python(|| Ok(self.try_reach(action)))?.unwrap_or_else(|| {
            Err(ViewError::new_err(
                "this view cannot be used on another thread, nor while one of its moves asks the policy; \
                 read what you need of it before",
            ))
        })
    }
}

impl<'b> Borrow<'_, 'b> {
    pub(crate) fn step(&self) -> Option<&Step<'b>> {
        match self {
            Self::StepToRead(step) => Some(step),
            Self::StepToBuild(step) => Some(step),
            _ => None,
        }
    }

    pub(crate) fn workers(&self) -> Option<&Workers> {
        match self {
            Self::Workers(workers) => Some(workers),
            Self::Rebalance(moves) => Some(moves.workers()),
            _ => None,
        }
    }
}
