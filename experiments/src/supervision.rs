//! Work that a host program, such as a Python interpreter, can follow and stop.
//!
//! Long loops call [`cancellation_point`]. Work stops by unwinding from there, since a policy's methods and the event loop
//! cannot fail. Without a [`Supervisor`], a cancellation point does nothing.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use indexmap::IndexSet;
use indicatif::WeakProgressBar;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::locks::lock;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

thread_local! {
    static CURRENT: RefCell<Option<Supervisor>> = const { RefCell::new(None) };
    /// Only the thread that has called [`Supervisor::run`] polls.
    static POLL: Cell<Option<Poll>> = const { Cell::new(None) };
}

/// Why work was stopped, in the host's own terms.
pub type Cause = Box<dyn Any + Send>;

/// Work has ended early. It has no cause if [`Supervisor::stop`] was called.
pub struct Stopped(pub Option<Cause>);

/// What a thread unwinds with.
struct Unwinding;

#[derive(Clone, Copy)]
struct Poll {
    ask_host: fn() -> Result<(), Cause>,
    due: Instant,
}

/// Follows one piece of work on all its threads. Its clones are the same supervisor.
#[derive(Clone, Default)]
pub struct Supervisor(Arc<State>);

#[derive(Default)]
struct State {
    is_stopped: AtomicBool,
    /// The first that was given.
    cause: Mutex<Option<Cause>>,
    /// `None` if they go to stderr.
    messages: Option<Mutex<Messages>>,
    /// `None` for one on each core.
    num_threads: Option<NonZeroUsize>,
    /// It is started when it is needed, and ends with the work.
    pool: Mutex<Option<Arc<ThreadPool>>>,
}

/// What the work has to tell its user.
#[derive(Default)]
pub(crate) struct Messages {
    /// Each with the unit that it counts.
    pub(crate) bars: Vec<(WeakProgressBar, String)>,
    /// What the wait is for, while there is no bar.
    pub(crate) notice: String,
    pub(crate) warnings: IndexSet<String>,
}

impl Supervisor {
    /// One that keeps the work's progress and warnings for the host, where the default lets them go to stderr.
    pub fn collecting(num_threads: Option<NonZeroUsize>) -> Self {
        Self(Arc::new(State {
            messages: Some(Mutex::default()),
            num_threads,
            ..State::default()
        }))
    }

    /// That of this thread's work.
    pub(crate) fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Does `work` on this thread, and there calls `ask_host` ten times a second. An error from that stops the work.
    pub fn run<T>(
        &self,
        ask_host: fn() -> Result<(), Cause>,
        work: impl FnOnce() -> T,
    ) -> Result<T, Stopped> {
        let due = Instant::now() + POLL_INTERVAL;
        let outer_poll = POLL.replace(Some(Poll { ask_host, due }));
        let result = catch_unwind(AssertUnwindSafe(|| self.enter(work)));
        POLL.set(outer_poll);
        *lock(&self.0.pool) = None;
        match result {
            Err(panic) if !is_stop(&*panic) => resume_unwind(panic),
            Ok(value) if !self.is_stopped() => Ok(value),
            _ => Err(Stopped(lock(&self.0.cause).take())),
        }
    }

    /// Makes each thread of the work unwind at its next cancellation point.
    pub fn stop(&self) {
        self.0.is_stopped.store(true, Ordering::Relaxed);
    }

    /// Whether the work has been stopped, though it may not have ended yet.
    pub fn is_stopped(&self) -> bool {
        self.0.is_stopped.load(Ordering::Relaxed)
    }

    /// The cancellation point for a thread that the work has started by itself.
    pub(crate) fn unwind_if_stopped(&self) {
        if self.is_stopped() {
            resume_unwind(Box::new(Unwinding));
        }
    }

    /// Does a part of the work on this thread.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(Some(self.clone()));
        let result = catch_unwind(AssertUnwindSafe(|| {
            self.unwind_if_stopped();
            work()
        }));
        CURRENT.set(outer);
        result.unwrap_or_else(|payload| resume_unwind(payload))
    }

    /// The work's own threads, since a host may fork, which leaves rayon's global pool without any. `None` if it is to
    /// stay on one thread, or no others can be started.
    pub(crate) fn pool(&self) -> Option<Arc<ThreadPool>> {
        let builder = match self.0.num_threads.map(NonZeroUsize::get) {
            Some(1) => return None,
            Some(count) => ThreadPoolBuilder::new().num_threads(count),
            None => ThreadPoolBuilder::new(),
        };
        let mut pool = lock(&self.0.pool);
        if pool.is_none() {
            *pool = builder.build().ok().map(Arc::new);
        }
        pool.clone()
    }

    /// `None` unless it is [collecting](Self::collecting).
    pub(crate) fn messages(&self) -> Option<MutexGuard<'_, Messages>> {
        self.0.messages.as_ref().map(lock)
    }
}

/// Unwinds if this thread's work has been stopped.
pub fn cancellation_point() {
    unwind_if_current_is_stopped();
    if let Some(Poll { ask_host, due }) = POLL.get()
        && Instant::now() >= due
    {
        if let Err(cause) = ask_host() {
            abort(cause);
        }
        let due = Instant::now() + POLL_INTERVAL;
        POLL.set(Some(Poll { ask_host, due }));
    }
}

/// Stops the work that this thread is part of, and unwinds.
pub fn abort(cause: Cause) -> ! {
    if let Some(supervisor) = Supervisor::current() {
        lock(&supervisor.0.cause).get_or_insert(cause);
        supervisor.stop();
    }
    resume_unwind(Box::new(Unwinding))
}

/// For `work` that a stop must not unwind out of, as where the host has called it. `None` if there has been a stop,
/// which the next cancellation point then takes further.
pub fn unless_stopped<T>(work: impl FnOnce() -> T) -> Option<T> {
    let result = catch_unwind(AssertUnwindSafe(|| {
        unwind_if_current_is_stopped();
        work()
    }));
    match result {
        Ok(value) => Some(value),
        Err(payload) if is_stop(&*payload) => None,
        Err(panic) => resume_unwind(panic),
    }
}

fn unwind_if_current_is_stopped() {
    CURRENT.with_borrow(|supervisor| {
        if let Some(supervisor) = supervisor {
            supervisor.unwind_if_stopped();
        }
    });
}

/// Whether what has been caught is a stop, which must be let through, and no panic.
pub(crate) fn is_stop(payload: &(dyn Any + Send)) -> bool {
    payload.is::<Unwinding>()
}
