//! The process of one worker, which a command has started.

use std::io::{self, BufRead};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::mpsc::{Sender, channel};

use serde::Serialize;
use twinfer_server::{Server, ServerError};

use super::messages::{ANSWER_MARK, Job, Ready, Results, Service};
use crate::error::{Error, Result};
use crate::progress::show_progress;
use crate::scenario::{Profile, Registry, Scenario, ScenarioBuilder};
use crate::twins::real::peers::advertised_host;
use crate::twins::real::serve::{ServeOptions, StartedServer};
use crate::twins::real::setup::{EngineSetup, WorkerPlace};
use crate::twins::real::timing::time_backend_in;

/// The exit code of a worker whose command has gone.
const ORPHANED: i32 = 1;

type Stopper = Box<dyn FnOnce() + Send>;

/// Reads a job from the standard input, and does it.
pub(crate) fn do_job(registry: &Registry) -> Result<()> {
    show_progress(false);
    let mut line = String::new();
    io::stdin().read_line(&mut line).map_err(Error::external)?;
    let job: Job = serde_json::from_str(&line).map_err(|cause| {
        Error::malformed(format!(
            "`worker` is started by `run`, `compare` and `calibrate` of the same release, with their standard input: {cause}"
        ))
    })?;
    let stoppers = watch_input();
    let scenario = ScenarioBuilder::from_toml(&job.scenario)?
        .registry(registry)
        .build()?;
    match job.service {
        Some(service) => serve(&scenario, job.place, &service, &stoppers),
        None => {
            answer(&time_backend_in(&scenario, Some(job.place))?.to_toml());
            Ok(())
        }
    }
}

/// At the next line, calls what has been sent to it. At the input's end, ends the process.
fn watch_input() -> Sender<Stopper> {
    let (sender, stoppers) = channel::<Stopper>();
    std::thread::spawn(move || {
        for _ in io::stdin().lock().lines().map_while(io::Result::ok) {
            if let Ok(stop) = stoppers.try_recv() {
                stop();
                return;
            }
        }
        std::process::exit(ORPHANED);
    });
    sender
}

fn answer(message: &impl Serialize) {
    let json = serde_json::to_string(message).expect("its keys are strings");
    println!("{ANSWER_MARK}{json}");
}

fn serve(
    scenario: &Scenario,
    place: WorkerPlace,
    service: &Service,
    stoppers: &Sender<Stopper>,
) -> Result<()> {
    let ip = if service.is_on_loopback {
        Ipv4Addr::LOCALHOST
    } else {
        Ipv4Addr::UNSPECIFIED
    };
    let listener = TcpListener::bind((ip, 0)).map_err(ServerError::from)?;
    let address = listener.local_addr().map_err(ServerError::from)?;
    let own_address = service.is_on_loopback.then(|| ip.to_string());
    let host = advertised_host(own_address.as_deref(), address)?;

    let mut setup = EngineSetup::for_worker(scenario, Some(place))?;
    if let Some(text) = &service.profile {
        let timed = Profile::from_toml(text)?;
        setup
            .scenario
            .change_profiles(|profile| profile.clone_from(&timed));
    }
    if !service.has_images {
        setup.leave_out_vision_tower();
    }
    let options = ServeOptions {
        api_key: Some(service.api_key.clone()),
        max_requests: Some(ServeOptions::MAX_REQUESTS),
        transfer_key: Some(service.transfer_key.clone()),
        transfer_host: Some(host.clone()),
        ..ServeOptions::default()
    };
    let StartedServer {
        mut started,
        model,
        mut options,
    } = StartedServer::new(scenario, setup, address, &options)?;
    options.is_measured = true;
    if service.is_recorded {
        for scheduler in started.engine.cluster().schedulers() {
            scheduler.start_recording();
        }
    }

    let server = Server::start(listener, &mut started.engine, model, options)?;
    let _ = stoppers.send(Box::new(server.stopper()));
    let fitted = &started.deployment.scenario;
    answer(&Ready {
        url: format!("http://{host}:{}", address.port()),
        device: started.device,
        engine: toml::to_string(fitted.engine()).map_err(Error::external)?,
        memory: fitted.profile().memory.clone(),
        loaded_bytes: started.loaded_bytes.remove(0),
        random_weights: started.random_weights,
    });
    server.run()?;

    let graphs = started.engine.graphs();
    let cluster = started.engine.cluster();
    answer(&Results {
        fcfs_takeovers: cluster.fcfs_takeovers(),
        graphs,
        recording: cluster
            .schedulers()
            .find_map(|scheduler| scheduler.take_recording()),
    });
    started.engine.stop_now();
    Ok(())
}
