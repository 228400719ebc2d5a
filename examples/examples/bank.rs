//! A bank whose handlers read, decide and write under a lock, and are fenced in case they lose it.
//!
//! ```sh
//! cargo run --example bank --features web
//!
//! # Twenty withdrawals of 10 race for a balance of 100. Exactly ten succeed.
//! curl --parallel --parallel-immediate -s -X POST 'localhost:3000/accounts/7/withdraw/10?try=[1-20]'
//! curl localhost:3000/accounts/7
//! curl -X POST localhost:3000/accounts/7/transfer/8/25   # refused: nothing is left
//! curl -X POST localhost:3000/accounts/8/transfer/7/25
//! curl localhost:3000/metrics
//! ```
//!
//! An argument, such as `127.0.0.1:4000`, sets another address.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use fenced_lock::{
    axum::{LockLayer, Locked},
    prelude::*,
};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

const OPENING_BALANCE: u64 = 100;
const WAIT: Duration = Duration::from_secs(5);

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // This one line chooses the backend. For all processes on a machine:
    //   let locker = FileLocker::open("bank-locks").await?;
    // For all that share a database, with `--features web,sql`:
    //   let locker = fenced_lock::sql::PgLocker::connect(sqlx::PgPool::connect("postgres://…").await?).await?;
    let locker = LocalLocker::new(Duration::from_secs(30))?;

    let handlers = TaskTracker::new();
    let app = routes(Bank::new(locker), &handlers).merge(metrics()?);

    let address = std::env::args().nth(1);
    let listener = TcpListener::bind(address.as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!(
        "The bank is open at http://{}. Ctrl-C closes it.",
        listener.local_addr()?
    );
    axum::serve(listener, app)
        .with_graceful_shutdown(async { tokio::signal::ctrl_c().await.unwrap() })
        .await?;
    // A withdrawal whose client has left is still running.
    handlers.close();
    handlers.wait().await;
    Ok(())
}

fn routes(bank: Bank, handlers: &TaskTracker) -> Router {
    let by_account = LockLayer::new(
        Arc::clone(&bank.locker),
        |Path((id, _)): Path<(u64, u64)>| lock_name(id),
    )
    .tracked_by(handlers.clone());
    Router::new()
        .route("/accounts/{id}", get(balance))
        .route(
            "/accounts/{id}/withdraw/{amount}",
            post(withdraw).route_layer(by_account),
        )
        .route("/accounts/{from}/transfer/{to}/{amount}", post(transfer))
        .with_state(bank)
}

/// With the feature `metrics`, the locks report to whichever recorder the program installs.
fn metrics() -> Result<Router, BuildError> {
    let seconds = [0.001, 0.01, 0.1, 1.0, 10.0];
    let prometheus = PrometheusBuilder::new()
        .set_buckets(&seconds)?
        .install_recorder()?;
    let upkeep = prometheus.clone();
    // Without this, times pile up in memory between scrapes.
    tokio::spawn(async move {
        loop {
            sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(Router::new().route("/metrics", get(async move || prometheus.render())))
}

async fn balance(State(bank): State<Bank>, Path(id): Path<u64>) -> String {
    let balance = bank.account(id).peek(|balance| *balance);
    format!("account {id} has {balance}\n")
}

/// With the layer: by the time this runs, the account is locked.
async fn withdraw(
    lock: Locked,
    State(bank): State<Bank>,
    Path((id, amount)): Path<(u64, u64)>,
) -> Result<String, Refusal> {
    let (account, fence) = (bank.account(id), lock.fence());
    let seen = account.read(fence, |balance| *balance)?;
    let left = approve(seen, amount).await?;
    account.write(fence, |balance| *balance = left)?;
    Ok(format!("account {id} has {left} (fence {fence})\n"))
}

/// The plain way: the handler awaits the locker itself, here for two names.
async fn transfer(
    State(bank): State<Bank>,
    Path((from, to, amount)): Path<(u64, u64, u64)>,
) -> Result<String, Refusal> {
    if from == to {
        return Err(Refusal::SameAccount);
    }
    let both = bank.locker.acquire_all([lock_name(from), lock_name(to)]);
    let both = timeout(WAIT, both).await.map_err(|_| Refusal::Busy)??;
    let fence = |id| both.fence(&lock_name(id)).expect("both are in the set");

    both.run(async {
        let read = |id| bank.account(id).read(fence(id), |balance| *balance);
        let left = approve(read(from)?, amount).await?;
        let gained = read(to)? + amount;

        // Both balances change in the inner write, so a refusal of either changes neither. The
        // lower account is always the outer one, so that two transfers cannot block each other.
        let mut changes = [(from, left), (to, gained)];
        changes.sort();
        let [(low, new_low), (high, new_high)] = changes;
        let (outer, inner) = (bank.account(low), bank.account(high));
        outer.write(fence(low), |low| {
            inner.write(fence(high), |high| (*low, *high) = (new_low, new_high))
        })??;
        Ok(format!(
            "account {from} has {left}, account {to} has {gained}\n"
        ))
    })
    .await
}

/// Gives what would be left. Slow enough that, without locks, requests would overwrite each other.
async fn approve(balance: u64, amount: u64) -> Result<u64, Refusal> {
    sleep(Duration::from_millis(20)).await;
    balance.checked_sub(amount).ok_or(Refusal::NoFunds)
}

fn lock_name(id: u64) -> String {
    format!("account:{id}")
}

#[derive(Clone, Debug)]
struct Bank {
    locker: Arc<dyn Locker>,
    accounts: Arc<Mutex<HashMap<u64, Arc<Fenced<u64>>>>>,
}

impl Bank {
    fn new(locker: impl Locker + 'static) -> Self {
        Self {
            locker: Arc::new(locker),
            accounts: Arc::default(),
        }
    }

    /// Opens the account at its first use.
    fn account(&self, id: u64) -> Arc<Fenced<u64>> {
        let mut accounts = self.accounts.lock().unwrap();
        let open = || Arc::new(Fenced::new(OPENING_BALANCE));
        Arc::clone(accounts.entry(id).or_insert_with(open))
    }
}

#[derive(Debug)]
enum Refusal {
    SameAccount,
    NoFunds,
    Busy,
    Lock(LockError),
}

impl From<LockError> for Refusal {
    fn from(error: LockError) -> Self {
        Self::Lock(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        match self {
            Self::SameAccount => (StatusCode::BAD_REQUEST, "a transfer needs two accounts\n"),
            Self::NoFunds => (StatusCode::UNPROCESSABLE_ENTITY, "not enough money\n"),
            Self::Busy => (StatusCode::CONFLICT, "an account is busy\n"),
            Self::Lock(LockError::NotHeld { .. } | LockError::StaleFence { .. }) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "the lock was lost\n")
            }
            Self::Lock(_) => (StatusCode::SERVICE_UNAVAILABLE, "no locks are to be had\n"),
        }
        .into_response()
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpStream,
        sync::Mutex,
        task::JoinSet,
        time::advance,
    };

    use super::*;

    /// The recorder is the process's, so it would count another test's locks too.
    static ALONE: Mutex<()> = Mutex::const_new(());

    async fn request(server: SocketAddr, line: &str) -> String {
        let (mut stream, mut reply) = (TcpStream::connect(server).await.unwrap(), String::new());
        let request = format!("{line} HTTP/1.0\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    #[tokio::test]
    async fn prometheus_sees_grants_holders_and_waiters() {
        let _alone = ALONE.lock().await;
        let bank = Bank::new(LocalLocker::new(Duration::from_secs(600)).unwrap());
        let app = routes(bank.clone(), &TaskTracker::new()).merge(metrics().unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, app).into_future());
        let has = |page: &str, metric: &str, value: u64| {
            page.contains(&format!(
                "\nfenced_lock_{metric}{{backend=\"local\"}} {value}\n"
            ))
        };

        let held = bank.locker.acquire(&lock_name(7)).await.unwrap();
        let withdrawals = (0..3).map(|_| request(server, "POST /accounts/7/withdraw/10"));
        let withdrawals = JoinSet::from_iter(withdrawals);
        let all_wait =
            async { while !has(&request(server, "GET /metrics").await, "waiting", 3) {} };
        timeout(WAIT, all_wait).await.unwrap();
        assert!(has(&request(server, "GET /metrics").await, "held", 1));

        drop(held);
        withdrawals.join_all().await;
        let page = request(server, "GET /metrics").await;
        for metric in ["grants_total", "wait_seconds_count", "hold_seconds_count"] {
            assert!(has(&page, metric, 4), "{page}");
        }
        assert!(has(&page, "held", 0) && has(&page, "waiting", 0), "{page}");
        assert!(!page.contains("account"), "{page}");
    }

    #[tokio::test(start_paused = true)]
    async fn the_total_stays_with_a_ttl_shorter_than_the_handlers() {
        let _alone = ALONE.lock().await;
        let ttl = Duration::from_millis(9);
        let (bank, mut transfers) = (Bank::new(LocalLocker::new(ttl).unwrap()), JoinSet::new());
        for n in 0..90 {
            let path = Path((n % 3, (n + 1 + n / 3 % 2) % 3, 1 + n % 7));
            transfers.spawn(transfer(State(bank.clone()), path));
        }
        // Now and then the whole process stalls for longer than a lease lasts.
        for _ in 0..20 {
            sleep(Duration::from_millis(47)).await;
            advance(2 * ttl).await;
        }
        let replies = transfers.join_all().await;
        assert!(replies.iter().any(Result::is_ok) && replies.iter().any(Result::is_err));
        let balances = (0..3).map(|id| bank.account(id).peek(|balance| *balance));
        assert_eq!(balances.sum::<u64>(), 3 * OPENING_BALANCE);
    }
}
