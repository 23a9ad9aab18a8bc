//! All-reduces between the GPUs of one process, each driven by its own thread, as NCCL's user guide lays out under
//! "Creating a Communicator", "Thread Safety" and "Using NCCL with CUDA Graphs".

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaStream;
use cudarc::nccl::{result, sys};
use twinfer_model::Dtype;
use twinfer_model::backend::{BackendError, Breaker, Collective, Result};

use crate::device::Sum;

struct Communicator(sys::ncclComm_t);

// SAFETY: any thread may use a communicator, one at a time, which the mutex around it sees to.
unsafe impl Send for Communicator {}

struct Group {
    /// One for each rank, until it is aborted or destroyed.
    communicators: Vec<Mutex<Option<Communicator>>>,
    is_broken: AtomicBool,
}

pub(crate) struct Nccl {
    group: Arc<Group>,
    rank: usize,
    stream: Arc<CudaStream>,
}

fn fault(error: result::NcclError) -> BackendError {
    BackendError::Device(format!(
        "NCCL: {:?}; set NCCL_DEBUG=WARN to see why",
        error.0
    ))
}

impl Group {
    fn take(&self, rank: usize) -> Option<Communicator> {
        self.communicators[rank].lock().ok()?.take()
    }
}

impl Nccl {
    /// A rank for each stream's device.
    pub(crate) fn connect(streams: Vec<Arc<CudaStream>>) -> Result<Vec<Self>> {
        // SAFETY: it only tries to load the library.
        if !unsafe { sys::is_culib_present() } {
            let advice = "libnccl.so was not found; install NCCL 2, and link its libnccl.so.2 under that name in a folder on LD_LIBRARY_PATH";
            return Err(BackendError::Unavailable(advice.into()));
        }
        let devices: Vec<i32> = streams
            .iter()
            .map(|stream| stream.context().ordinal() as i32)
            .collect();
        let mut raw = vec![std::ptr::null_mut(); devices.len()];
        // SAFETY: both arrays have one entry for each device.
        unsafe { result::comm_init_all(raw.as_mut_ptr(), devices.len() as i32, devices.as_ptr()) }
            .map_err(fault)?;
        let communicators = raw
            .into_iter()
            .map(|each| Mutex::new(Some(Communicator(each))))
            .collect();
        let group = Arc::new(Group {
            communicators,
            is_broken: false.into(),
        });
        Ok(streams
            .into_iter()
            .enumerate()
            .map(|(rank, stream)| Self {
                group: group.clone(),
                rank,
                stream,
            })
            .collect())
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.group.is_broken.load(Ordering::SeqCst) {
            Err(BackendError::Abandoned)
        } else {
            Ok(())
        }
    }
}

impl Collective<Sum> for Nccl {
    /// Puts it on the stream, or into the graph that the stream is capturing.
    fn all_reduce(
        &self,
        &mut Sum {
            from,
            to,
            count,
            dtype,
        }: &mut Sum,
    ) -> Result<()> {
        self.check()?;
        let held = self.group.communicators[self.rank]
            .lock()
            .map_err(|_| BackendError::Abandoned)?;
        let (communicator, stream) = (
            held.as_ref().ok_or(BackendError::Abandoned)?.0,
            self.stream.cu_stream().cast(),
        );
        let dtype = if dtype == Dtype::F32 {
            sys::ncclDataType_t::ncclFloat32
        } else {
            sys::ncclDataType_t::ncclBfloat16
        };
        // SAFETY: both ranges lie in buffers of the communicator's device, as does the stream, and the lock is held.
        let sum = unsafe {
            result::all_reduce(
                from.0 as _,
                to.0 as _,
                count,
                dtype,
                sys::ncclRedOp_t::ncclSum,
                communicator,
                stream,
            )
        };
        sum.map(drop).map_err(fault)
    }

    /// An abort stops a rank's kernels at once, but may then wait for its graphs to go, so each has its own thread.
    fn breaker(&self) -> Breaker {
        let group = self.group.clone();
        Arc::new(move || {
            group.is_broken.store(true, Ordering::SeqCst);
            for (rank, group) in
                std::iter::repeat_n(group.clone(), group.communicators.len()).enumerate()
            {
                std::thread::spawn(move || {
                    // SAFETY: the communicator has been taken, so nothing uses it again.
                    group
                        .take(rank)
                        .map(|taken| unsafe { result::comm_abort(taken.0) }.is_ok())
                });
            }
        })
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        if self.check().is_ok()
            && let Some(taken) = self.group.take(self.rank)
        {
            // SAFETY: the communicator has been taken, and its stream has been waited for.
            let _ = unsafe { result::comm_destroy(taken.0) };
        }
    }
}
