//! The bank in a database. Its SQL is never prepared, so that it works behind a pooler.

use lock_tests::sql::Db;
use sqlx::{Connection, MySql, Postgres, Sqlite};

use crate::{
    NAMES,
    bank::{Account, Books, OPENING_BALANCE, Transfer},
};

pub(crate) async fn create(url: &str) {
    let accounts = (0..NAMES).map(|id| format!("({id}, {OPENING_BALANCE}, 0)"));
    let accounts = accounts.collect::<Vec<_>>().join(", ");
    if url.starts_with("sqlite") {
        run_at(url, "PRAGMA journal_mode = WAL".to_owned())
            .await
            .unwrap();
    }
    let create = format!(
        "CREATE TABLE accounts (id INT PRIMARY KEY, balance BIGINT NOT NULL, moves BIGINT NOT NULL);
         CREATE TABLE transfers (id BIGINT PRIMARY KEY);
         INSERT INTO accounts VALUES {accounts}"
    );
    run_at(url, create).await.unwrap();
}

pub(crate) async fn books(url: &str) -> Books {
    let transfers = run_at(url, "SELECT id FROM transfers".to_owned()).await;
    Books {
        accounts: accounts(&run_at(url, select("TRUE")).await.unwrap()),
        transfers: transfers.unwrap().into_iter().collect(),
    }
}

pub(crate) async fn read<DB: Db>(conn: &mut DB::Connection, name: usize) -> sqlx::Result<Account> {
    let columns = DB::run(conn, select(&format!("id = {name}"))).await?;
    Ok(accounts(&columns)[0])
}

pub(crate) async fn read_both<DB: Db>(
    conn: &mut DB::Connection,
    transfer: Transfer,
) -> sqlx::Result<[Account; 2]> {
    let [a, b] = transfer.names;
    let columns = DB::run(conn, select(&format!("id IN ({a}, {b})"))).await?;
    Ok(accounts(&columns).try_into().expect("two accounts"))
}

/// To be run in a transaction.
pub(crate) async fn write<DB: Db>(
    conn: &mut DB::Connection,
    transfer: Transfer,
    accounts: [Account; 2],
) -> sqlx::Result<()> {
    let mut sql = format!("INSERT INTO transfers VALUES ({})", transfer.id);
    for (id, Account { balance, moves }) in transfer.names.into_iter().zip(accounts) {
        sql +=
            &format!("; UPDATE accounts SET balance = {balance}, moves = {moves} WHERE id = {id}");
    }
    DB::run(conn, sql).await.map(drop)
}

/// The balances, and then the moves.
fn select(filter: &str) -> String {
    let rows = format!("FROM accounts WHERE {filter} ORDER BY id");
    format!("SELECT balance {rows}; SELECT moves {rows}")
}

fn accounts(columns: &[i64]) -> Vec<Account> {
    let (balances, moves) = columns.split_at(columns.len() / 2);
    let pairs = balances.iter().zip(moves);
    pairs
        .map(|(&balance, &moves)| Account { balance, moves })
        .collect()
}

async fn run_at(url: &str, sql: String) -> sqlx::Result<Vec<i64>> {
    async fn run<DB: Db>(url: &str, sql: String) -> sqlx::Result<Vec<i64>> {
        let mut conn = DB::Connection::connect(url).await?;
        let rows = DB::run(&mut conn, sql).await?;
        conn.close().await.map(|()| rows)
    }

    match url.split(':').next() {
        Some("postgres") => run::<Postgres>(url, sql).await,
        Some("mysql") => run::<MySql>(url, sql).await,
        _ => run::<Sqlite>(url, sql).await,
    }
}
