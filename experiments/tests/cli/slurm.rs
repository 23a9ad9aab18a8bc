use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::process::{Child, Stdio};

use super::*;

pub(super) struct Daemon(pub(super) Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn output_of(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout)
        .unwrap()
        .trim()
        .into()
}

/// One node with so many CPUs, reached on loopback, with a key of its own.
pub(super) fn start_cluster(folder: &TempDir, cpus: u32) -> (String, [Daemon; 3]) {
    let (root, user) = (
        folder.path().display(),
        output_of(Command::new("id").arg("-un")),
    );
    std::fs::set_permissions(folder, PermissionsExt::from_mode(0o755)).unwrap();
    let mut key = std::fs::OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(format!("{root}/key"))
        .unwrap();
    let mut random = [0; 64];
    std::io::Read::read_exact(
        &mut std::fs::File::open("/dev/urandom").unwrap(),
        &mut random,
    )
    .and_then(|()| key.write_all(&random))
    .unwrap();
    let [control, node] = [(); 2]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|held| held.local_addr().unwrap().port());
    let settings = format!(
        "ClusterName=test SlurmctldHost=localhost SlurmctldPort={control} SlurmdPort={node} SlurmUser={user} SlurmdUser={user} \
         AuthInfo=socket={root}/munge StateSaveLocation={root}/state SlurmdSpoolDir={root}/spool SlurmctldPidFile={root}/c.pid \
         SlurmdPidFile={root}/d.pid ProctrackType=proctrack/linuxproc SlurmdParameters=config_overrides MailProg=/bin/true \
         SchedulerParameters=batch_sched_delay=0,sched_interval=1 ReturnToService=2 SelectType=select/cons_tres SelectTypeParameters=CR_CPU"
    );
    let nodes = format!(
        "NodeName=one NodeAddr=127.0.0.1 CPUs={cpus}\nPartitionName=all Nodes=one Default=YES"
    );
    let config = write(
        folder,
        "slurm.conf",
        format!("{}\n{nodes}\n", settings.replace(' ', "\n")),
    );
    let start = |line: String| {
        let mut words = line.split(' ');
        let mut daemon = Command::new(format!("/usr/sbin/{}", words.next().unwrap()));
        Daemon(
            daemon
                .args(words)
                .env("SLURM_CONF", &config)
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    };
    let munge = start(format!(
        "munged -F -f --key-file={root}/key --socket={root}/munge --pid-file={root}/m.pid --seed-file={root}/seed"
    ));
    wait_until(|| folder.path().join("munge").exists());
    let daemons = [
        start("slurmctld -D".into()),
        start("slurmd -D -N one".into()),
        munge,
    ];
    wait_until(|| {
        output_of(
            Command::new("sinfo")
                .args(["-ho", "%t"])
                .env("SLURM_CONF", &config),
        ) == "idle"
    });
    (config, daemons)
}

#[test]
#[ignore = "needs Debian's slurmctld, slurmd and slurm-client"]
fn a_sweep_on_slurm_equals_the_local_one_though_a_task_is_killed() {
    let folder = TempDir::new().unwrap();
    let (config, _daemons) = start_cluster(&folder, 1);
    let plain = format!("sweep {}", write(&folder, "a.toml", super::sweep::GRID));
    // The tasks begin late enough for the second to be killed first.
    let mut sweep = command(&format!(
        "{plain} --json --slurm 3 --sbatch=--begin=now+3 --out {}/out",
        folder.path().display()
    ));
    let child = sweep
        .env("SLURM_CONF", &config)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut job = String::new();
    wait_until(|| {
        job = output_of(
            Command::new("squeue")
                .args(["-ho", "%F"])
                .env("SLURM_CONF", &config),
        );
        !job.is_empty()
    });
    assert!(
        Command::new("scancel")
            .arg(format!("{job}_2"))
            .env("SLURM_CONF", &config)
            .status()
            .unwrap()
            .success()
    );
    let output = child.wait_with_output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        log,
        "Submitting shard 1,2,3 of 3, and waiting.\nSubmitting shard 2 of 3, and waiting.\n"
    );
    assert_eq!(
        serde_json::from_slice::<Value>(&output.stdout).unwrap(),
        json(&plain)
    );
}
