//! A bank whose withdrawals are serialised by account.
//!
//! ```sh
//! cargo run --example bank --features web
//!
//! # Twenty withdrawals of 10 race for a balance of 100. Exactly ten succeed.
//! curl --parallel --parallel-immediate -s -X POST 'localhost:3000/accounts/7/withdraw/10?try=[1-20]'
//! curl localhost:3000/accounts/7
//! curl -X POST localhost:3000/accounts/7/transfer/8/25   # refused: nothing is left
//! curl -X POST localhost:3000/accounts/8/transfer/7/25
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
    routing::{get, post},
};
use fenced_lock::{
    axum::{LockLayer, Locked},
    prelude::*,
};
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

    let bank = Bank {
        locker: Arc::new(locker),
        accounts: Arc::default(),
    };
    let handlers = TaskTracker::new();
    let by_account = LockLayer::new(
        Arc::clone(&bank.locker),
        |Path((id, _)): Path<(u64, u64)>| lock_name(id),
    )
    .tracked_by(handlers.clone());
    let app = Router::new()
        .route("/accounts/{id}", get(balance))
        .route(
            "/accounts/{id}/withdraw/{amount}",
            post(withdraw).route_layer(by_account),
        )
        .route("/accounts/{from}/transfer/{to}/{amount}", post(transfer))
        .with_state(bank);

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

type Reply = Result<String, (StatusCode, &'static str)>;

async fn balance(State(bank): State<Bank>, Path(id): Path<u64>) -> String {
    format!("account {id} has {}\n", bank.read(id).await)
}

/// With the layer: by the time this runs, the account is locked.
async fn withdraw(
    lock: Locked,
    State(bank): State<Bank>,
    Path((id, amount)): Path<(u64, u64)>,
) -> Reply {
    let left = bank.read(id).await.checked_sub(amount).ok_or(NO_FUNDS)?;
    bank.write(&[(id, lock.fence(), left)])?;
    Ok(format!(
        "account {id} has {left} (fence {})\n",
        lock.fence()
    ))
}

/// The plain way: the handler awaits the locker itself, here for two names.
async fn transfer(
    State(bank): State<Bank>,
    Path((from, to, amount)): Path<(u64, u64, u64)>,
) -> Reply {
    if from == to {
        return Err((StatusCode::BAD_REQUEST, "a transfer needs two accounts\n"));
    }
    let locks = timeout(
        WAIT,
        bank.locker.acquire_all([lock_name(from), lock_name(to)]),
    )
    .await
    .map_err(|_| (StatusCode::CONFLICT, "an account is busy\n"))?
    .map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, "no locks are to be had\n"))?;
    let fence = |id| locks.fence(&lock_name(id)).expect("both are in the set");

    let left = bank.read(from).await.checked_sub(amount).ok_or(NO_FUNDS)?;
    let gained = bank.read(to).await + amount;
    bank.write(&[(from, fence(from), left), (to, fence(to), gained)])?;
    locks.release().await.map_err(|_| LOST)?;
    Ok(format!(
        "account {from} has {left}, account {to} has {gained}\n"
    ))
}

const NO_FUNDS: (StatusCode, &str) = (StatusCode::UNPROCESSABLE_ENTITY, "not enough money\n");
const LOST: (StatusCode, &str) = (StatusCode::INTERNAL_SERVER_ERROR, "the lock was lost\n");

fn lock_name(id: u64) -> String {
    format!("account:{id}")
}

#[derive(Clone)]
struct Bank {
    locker: Arc<dyn Locker>,
    /// Stands in for a database: each account's balance, with the fence of its last write.
    accounts: Arc<Mutex<HashMap<u64, (Fence, u64)>>>,
}

impl Bank {
    /// Slow enough that, without locks, requests would overwrite each other.
    async fn read(&self, id: u64) -> u64 {
        let account = self.accounts.lock().unwrap().get(&id).copied();
        sleep(Duration::from_millis(20)).await;
        account.map_or(OPENING_BALANCE, |(_, balance)| balance)
    }

    /// Writes all of the balances, or none if a later holder has written one of them.
    fn write(&self, balances: &[(u64, Fence, u64)]) -> Result<(), (StatusCode, &'static str)> {
        let mut accounts = self.accounts.lock().unwrap();
        for (id, fence, _) in balances {
            if accounts.get(id).is_some_and(|(highest, _)| highest > fence) {
                return Err(LOST);
            }
        }
        accounts.extend(
            balances
                .iter()
                .map(|&(id, fence, balance)| (id, (fence, balance))),
        );
        Ok(())
    }
}
