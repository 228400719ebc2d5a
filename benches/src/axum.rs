//! A route behind `LockLayer` against the same route with no lock, under `wrk`.

use std::{process::Command, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Path, State},
    routing::{MethodRouter, get},
};
use lock_axum::LockLayer;
use lock_local::LocalLocker;
use tokio::{net::TcpListener, runtime::Runtime};

use crate::harness::{Cell, Role, table};

const ROUNDS: usize = 7;

/// Goes through 100,000 accounts. The requests are made beforehand, to keep `wrk` cheap.
const SCRIPT: &str = r#"
local requests, sent = {}, 0
function init()
    for id = 1, 100000 do requests[id] = wrk.format("GET", "/accounts/" .. id) end
end
function request()
    sent = sent + 1
    return requests[sent % #requests + 1]
end
function done(summary)
    local errors = summary.errors
    assert(errors.connect + errors.read + errors.write + errors.status + errors.timeout == 0)
    print(summary.duration * 1000 / summary.requests)
end
"#;

pub(crate) fn run() {
    if Command::new("wrk").arg("--version").output().is_err() {
        println!("\nThe axum section was NOT run: install `wrk`.");
        return;
    }
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, SCRIPT).unwrap();
    // One thread, so that the server is the bottleneck and `wrk` has a core of its own.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().unwrap();

    table(
        "axum under wrk, 64 connections, 100,000 keys: time per request",
        &[
            "Handler",
            "`LockLayer`",
            "Baseline",
            "Ratio",
            "Lock taken in the handler",
        ],
    );
    cell::<false>("Never waits", &runtime, script.path());
    cell::<true>("Waits once", &runtime, script.path());
}

fn cell<const WAITS: bool>(label: &str, runtime: &Runtime, script: &std::path::Path) {
    type Peer = key_mutex::tokio::KeyMutex<String, ()>;
    let name = |id: u64| format!("account:{id}");
    let locker = LocalLocker::new(Duration::from_secs(30)).unwrap();

    let layer = LockLayer::new(Arc::new(locker.clone()), move |Path(id)| name(id));
    let layered = get(balance::<WAITS>).route_layer(layer);
    let plain = get(
        move |State(locker): State<LocalLocker>, id: Path<u64>| async move {
            let _lease = locker.acquire(&name(*id)).await.unwrap();
            balance::<WAITS>(id).await
        },
    );
    let peer = get(
        move |State(locks): State<Arc<Peer>>, id: Path<u64>| async move {
            let _guard = locks.lock(name(*id)).await;
            balance::<WAITS>(id).await
        },
    );

    let sampler = |route| sampler(runtime, script, route);
    Cell::new(label, ROUNDS)
        .with(Role::Ours, "", sampler(layered))
        .with(Role::Peer, "no lock", sampler(get(balance::<WAITS>)))
        .with(
            Role::Limit,
            "`LocalLocker`",
            sampler(plain.with_state(locker)),
        )
        .with(
            Role::Limit,
            "key-mutex",
            sampler(peer.with_state(Arc::new(Peer::new()))),
        )
        .report();
}

async fn balance<const WAITS: bool>(Path(id): Path<u64>) -> String {
    if WAITS {
        // The cheapest real wait: another task answers.
        tokio::spawn(async {}).await.unwrap();
    }
    format!("account {id} has 100\n")
}

/// Serves `route`, and gives a sampler that loads it for a second.
fn sampler<'a>(
    runtime: &Runtime,
    script: &'a std::path::Path,
    route: MethodRouter,
) -> impl FnMut() -> f64 + use<'a> {
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let app = Router::new().route("/accounts/{id}", route);
    runtime.spawn(axum::serve(listener, app).into_future());
    move || {
        let mut wrk = Command::new("wrk");
        wrk.args(["-t1", "-c64", "-d1s", &url, "-s"]).arg(script);
        let output = wrk.output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        let nanos = report.lines().last().and_then(|line| line.parse().ok());
        nanos.unwrap_or_else(|| panic!("wrk met errors: {output:?}"))
    }
}
