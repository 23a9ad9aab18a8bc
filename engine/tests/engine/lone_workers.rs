//! An engine that is one prefill or one decode worker. The bytes themselves move in the tests of `serve --role`.

use twinfer_engine::CacheLocation;

use super::*;

const ID: RequestId = RequestId(0);
const PROMPT_LEN: u32 = 150;

/// An engine with one request that is ready for its transfer, and where that has its cache.
fn ready(role: Role, ranks: u32) -> (Engine, CacheLocation, Log) {
    let tweak = |settings: &mut EngineSettings| settings.tensor_parallel_size = ranks;
    let (worker, config, _) = load_as(role, &committed("moe-fp8"), &cpu, &tweak).unwrap();
    let scheduler = Scheduler::new(config, Box::new(Fcfs::default())).unwrap();
    let cluster = Cluster::new(vec![scheduler], Box::new(RoundRobin::default()));
    let mut engine = Engine::new(cluster, vec![worker]).unwrap();
    engine.submit(Submission::new(
        ID,
        Nanos::ZERO,
        Vec::from_iter(0..PROMPT_LEN),
        2,
    ));
    let mut log = Log::default();
    loop {
        log.advance(&mut engine);
        if let Some((_, location)) = engine.take_ready_transfers().pop() {
            return (engine, location, log);
        }
    }
}

#[test]
fn a_request_that_is_cancelled_keeps_its_blocks_until_nothing_writes_to_them() {
    let (mut engine, _, mut log) = ready(Role::Decode, 1);
    engine.abort(ID, None);
    assert!(engine.cluster().scheduler(0).load().used_blocks > 0);
    engine.end_transfer(ID, true);
    log.serve(&mut engine, []);
    assert_eq!(
        (&log.ended[&0].ending, log.shapes.len()),
        (&Ending::Cancelled, 0)
    );
}

#[test]
fn the_reads_fill_each_byte_of_a_cache_once_whatever_the_ranks() {
    let model = spec(&committed("moe-fp8"));
    let mut settings = EngineSettings::defaults(Preset::Vllm, &model, Bytes(0));
    settings.dtype = Some(Dtype::F32);
    let whole = Shard::new(&model, &settings).unwrap();
    let kv = whole.kv_bytes_per_token() * (PROMPT_LEN as usize - 1) * whole.cached_layers(0);
    let states = whole.state_bytes(0) * model.mixers(twinfer_model::Mixer::Gdn);

    for (prefill_ranks, decode_ranks) in [(1, 1), (2, 1), (1, 2)] {
        let (prefill, source, _) = ready(Role::Prefill, prefill_ranks);
        let (decode, destination, _) = ready(Role::Decode, decode_ranks);
        let [from, to] = [&prefill, &decode].map(|engine| engine.pool_layout().unwrap());
        let reads = to.plan_reads(&destination, &from, &source).concat();
        let bytes: usize = reads.iter().map(|read| read.to.len).sum();
        assert_eq!(Bytes(bytes as u64), kv + states);
        let sources = Vec::from_iter(reads.iter().map(|read| read.from));
        let targets = Vec::from_iter(reads.iter().map(|read| read.to));
        for mut spans in [sources, targets] {
            spans.sort_by_key(|span| span.start);
            assert!(spans.is_sorted_by(|a, b| a.start + a.len as u64 <= b.start));
        }
    }
}
