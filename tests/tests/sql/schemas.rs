//! Where PostgreSQL's objects live, and its namespaces.

use futures_util::future::join_all;
use lock_core::{Lease, LockError};
use lock_sql::{Builder, Error, PgLocker};
use sqlx::Postgres;

use crate::{env::*, own_transactions::grant_in_own_transaction};

on!(postgres:
    a_role_without_rights_in_public_uses_its_own_schema_and_others_follow,
    a_role_that_cannot_use_the_objects_makes_no_others,
    released_objects_in_public_serve_with_their_old_rights,
    a_chosen_schema_is_text_and_others_follow,
    a_schema_that_cannot_be_named_is_refused,
    lockers_that_choose_different_schemas_never_use_two_counters,
    a_second_set_of_objects_does_not_go_unnoticed,
    a_namespace_is_text_and_keeps_lockers_apart,
);

/// Would end a quoted name, a string, a dollar quote or a format.
const ODD: &str = "Od\"d'; $$ \\ %s {x}.é--";

/// The objects as released, spelled out so that no edit of the schema can change them.
fn released_objects(schema: &str, ceiling: u64) -> String {
    format!(
        "CREATE SEQUENCE {schema}.fenced_lock_fence;
        CREATE TABLE {schema}.fenced_lock_resource (id bytea PRIMARY KEY, fence bigint NOT NULL);
        CREATE TABLE {schema}.fenced_lock_state (id int PRIMARY KEY, format bigint NOT NULL, ceiling bigint NOT NULL);
        INSERT INTO {schema}.fenced_lock_state VALUES (1, 1, {ceiling})"
    )
}

/// A role that owns the schema of its name, and has no rights in `public`.
async fn hardened(env: &Env<Postgres>) -> Env<Postgres> {
    let (as_role, role) = (env.role().await, env.namespace());
    env.run(&format!(
        "REVOKE ALL ON SCHEMA public FROM PUBLIC; CREATE SCHEMA AUTHORIZATION {role}"
    ))
    .await;
    as_role
}

async fn assert_objects_only_in(env: &Env<Postgres>, schema: &str) {
    let schema = schema.replace('\'', "''");
    let places = format!(
        "SELECT (nspname = '{schema}')::int FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relname IN ('fenced_lock_fence', 'fenced_lock_resource', 'fenced_lock_state')"
    );
    assert_eq!(env.run(&places).await, [1, 1, 1]);
}

/// Every way to lock and to check works for each, in one order and with one record.
async fn assert_work_together(env: &Env<Postgres>, lockers: [&PgLocker; 2]) {
    let mut fences = Vec::new();
    for locks in [lockers[0], lockers[1], lockers[0]] {
        fences.push(grant(locks, "name").await.unwrap());
        fences.push(grant_in_session(locks, "name").await.unwrap());
        fences.push(grant_in_own_transaction(env, locks, "name").await.unwrap());
        let scope = locks.with_transaction(async |tx| {
            let fence = tx.lock("name").await?;
            tx.check_fence("name", fence).await?;
            Ok::<_, Error>(fence)
        });
        fences.push(scope.await.unwrap());
    }
    assert_rising(&fences);
    let mut tx = env.pool(1).begin().await.unwrap();
    let stale = lockers[1].check_fence_in(&mut tx, "name", fences[7]).await;
    assert_code(stale, "LOCK_STALE_FENCE");
}

async fn a_role_without_rights_in_public_uses_its_own_schema_and_others_follow(env: Env<Postgres>) {
    let as_role = hardened(&env).await;
    assert_work_together(&as_role, [&as_role.locker().await, &env.locker().await]).await;
    assert_objects_only_in(&env, env.namespace()).await;
}

async fn a_role_that_cannot_use_the_objects_makes_no_others(env: Env<Postgres>) {
    let as_role = hardened(&env).await;
    drop(env.locker().await);
    assert_refused(as_role.builder().connect().await, "GRANT");
    assert_objects_only_in(&env, "public").await;
}

async fn released_objects_in_public_serve_with_their_old_rights(env: Env<Postgres>) {
    let (as_role, role) = (hardened(&env).await, env.namespace());
    env.run(&released_objects("public", FAR_AHEAD)).await;
    env.run(&format!(
        "GRANT USAGE ON SCHEMA public TO {role};
        GRANT USAGE, UPDATE ON SEQUENCE public.fenced_lock_fence TO {role};
        GRANT SELECT, INSERT, UPDATE ON public.fenced_lock_state, public.fenced_lock_resource TO {role}"
    ))
    .await;
    let locks = as_role.locker().await;
    assert!(grant(&locks, "name").await.unwrap().get() > FAR_AHEAD);
    assert_work_together(&as_role, [&locks, &env.locker().await]).await;
    assert_objects_only_in(&env, "public").await;
}

async fn a_chosen_schema_is_text_and_others_follow(env: Env<Postgres>) {
    env.run(&format!("CREATE SCHEMA \"{}\"", ODD.replace('"', "\"\"")))
        .await;
    let chose = env.builder().schema(ODD).connect().await.unwrap();
    assert_work_together(&env, [&chose, &env.locker().await]).await;
    assert_objects_only_in(&env, ODD).await;
}

async fn a_schema_that_cannot_be_named_is_refused(env: Env<Postgres>) {
    // The server would cut a longer name down to this one.
    let longest = "s".repeat(63);
    env.run(&format!("CREATE SCHEMA {longest}")).await;
    for schema in ["", "public\0", &format!("{longest}s")] {
        assert_refused(env.builder().schema(schema).connect().await, "schema");
    }
}

/// Connects them all at once, and gives those that were not refused.
async fn accepted<const N: usize>(builders: [Builder<Postgres>; N]) -> Vec<PgLocker> {
    let outcomes = join_all(builders.map(Builder::connect)).await.into_iter();
    let accepted =
        outcomes.filter(|outcome| !matches!(outcome, Err(LockError::Misconfigured { .. })));
    accepted.map(Result::unwrap).collect()
}

async fn lockers_that_choose_different_schemas_never_use_two_counters(env: Env<Postgres>) {
    env.run("CREATE SCHEMA a; CREATE SCHEMA b").await;
    let builders = || ["a", "b", "public", "a", "b"].map(|schema| env.builder().schema(schema));
    // While the objects are being made, and once they exist.
    for _ in 0..2 {
        assert!(!accepted(builders()).await.is_empty());
        let counters = "SELECT count(*) FROM pg_class WHERE relname = 'fenced_lock_fence'";
        assert_eq!(env.run(counters).await, [1]);
    }
}

/// The released version makes its objects in `public`, whatever other schemas have.
async fn a_second_set_of_objects_does_not_go_unnoticed(env: Env<Postgres>) {
    env.run("CREATE SCHEMA own").await;
    env.run(&released_objects("own", 0)).await;
    env.run(&released_objects("public", FAR_AHEAD)).await;
    for locks in accepted([env.builder(), env.builder().schema("own")]).await {
        assert!(grant(&locks, "name").await.unwrap().get() > FAR_AHEAD);
    }
}

async fn a_namespace_is_text_and_keeps_lockers_apart(env: Env<Postgres>) {
    let within =
        async |namespace: &str| env.builder().namespace(namespace).connect().await.unwrap();
    let (odd, same, empty) = (within(ODD).await, within(ODD).await, within("").await);
    let lease = odd.acquire("name").await.unwrap();
    assert!(is_held(&same, "name").await && !is_held(&empty, "name").await);
    assert!(!is_held(&within(&ODD.to_lowercase()).await, "name").await);
    assert!(!is_held(&within(&format!("{ODD}n")).await, "ame").await);
    let mut tx = env.pool(1).begin().await.unwrap();
    assert_eq!(same.try_lock_in(&mut tx, "name").await.unwrap(), None);
    let scope = same.with_transaction(async |tx| Ok::<_, Error>(tx.try_lock("name").await?));
    assert_eq!(scope.await.unwrap(), None);
    lease.release().await.unwrap();

    let _lease = empty.acquire("name").await.unwrap();
    assert!(
        env.holder("name").await.is_some(),
        "the empty namespace has sqlx's keys"
    );
}
