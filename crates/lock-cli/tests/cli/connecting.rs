//! Passwords, TLS, and servers that do not answer.

use std::{fs, os::unix::fs::PermissionsExt};

use lock_tests::{Kind, Server};
use tokio::net::TcpSocket;

use crate::support::*;

/// Runs `echo ran` with the server's URL in the environment.
async fn run_at(url: &str) -> Ran {
    let (scheme, _) = url.split_once(':').unwrap();
    let locks = Locks::at(&[]);
    let mut run = locks.command("run", &["connecting", "--", "echo", "ran"]);
    ran(run.env(format!("FENCED_LOCK_{}", scheme.to_uppercase()), url)).await
}

#[tokio::test]
async fn a_server_that_refuses_or_never_answers_is_69() {
    let fails = async |scheme: &str, listens: bool, cause: &str| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!(
            "{scheme}://app:hunter2@{}/app",
            socket.local_addr().unwrap()
        );
        let _open = if listens {
            Ok(socket.listen(8).unwrap())
        } else {
            Err(socket)
        };
        run_at(&url).await.fails(69, cause);
    };
    tokio::join!(
        fails("postgres", false, "refused"),
        fails("mysql", false, "refused"),
        fails("postgres", true, "no connection in 5s"),
        fails("mysql", true, "no connection in 5s"),
    );
}

/// A key and a certificate for 127.0.0.1, signed by `ca.crt` and not by `other.crt`.
async fn certificates() -> Locks {
    let script = "
        set -e
        new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        for ca in ca other; do $new -subj /CN=$ca -keyout $ca.key -out $ca.crt; done
        $new -subj /CN=server -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
        # As root, tests/server runs PostgreSQL as nobody.
        [ $(id -u) != 0 ] || chown nobody server.key";
    let files = Locks::at(&[]);
    fs::set_permissions(files.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    ran(clean("sh").args(["-c", script]).current_dir(files.path("")))
        .await
        .success();
    files
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_checks_the_password_and_we_check_its_certificate() {
    let files = certificates().await;
    let path = |name| files.path(name).display().to_string();
    let rules =
        "local all all trust\nhost all postgres all trust\nhostssl all app all scram-sha-256\n";
    fs::write(path("hba"), rules).unwrap();
    let settings = [
        "ssl=on",
        &format!("ssl_cert_file={}", path("server.crt")),
        &format!("ssl_key_file={}", path("server.key")),
        &format!("hba_file={}", path("hba")),
    ];
    let server = Server::start(Kind::Postgres, &settings).await;
    let database = server.database().await;
    database
        .execute("CREATE ROLE app SUPERUSER LOGIN PASSWORD 'hunter2/@'")
        .await;
    let url = |login, ca| {
        let url = database.url_as(login);
        format!("{url}?sslmode=verify-full&sslrootcert={}", path(ca))
    };

    let right = url("app:hunter2%2F%40", "ca.crt");
    assert_eq!(run_at(&right).await.success(), "ran\n");
    run_at(&url("app:hunter2", "ca.crt"))
        .await
        .fails(69, "password authentication failed");
    run_at(&url("app:hunter2%2F%40", "other.crt"))
        .await
        .fails(69, "certificate");
    run_at(&right.replace("127.0.0.1", "localhost"))
        .await
        .fails(69, "not valid for name");
    run_at(&right.replace("verify-full", "disable"))
        .await
        .fails(69, "no encryption");
}

async fn checks_the_password_and_we_check_its_certificate(kind: Kind, more: &[&str]) {
    let files = certificates().await;
    let path = |name| files.path(name).display().to_string();
    let cert = format!("ssl-cert={}", path("server.crt"));
    let key = format!("ssl-key={}", path("server.key"));
    let server = Server::start(kind, &[&[&*cert, &key], more].concat()).await;
    let database = server.database().await;
    let users = "CREATE USER app IDENTIFIED BY 'hunter2' REQUIRE SSL; GRANT ALL ON *.* TO app;
                 CREATE USER plain IDENTIFIED BY 'hunter2'; GRANT ALL ON *.* TO plain";
    database.execute(users).await;
    let url = |login, ca| {
        let url = database.url_as(login);
        format!("{url}?ssl-mode=verify_identity&ssl-ca={}", path(ca))
    };

    assert_eq!(
        run_at(&url("app:hunter2", "ca.crt")).await.success(),
        "ran\n"
    );
    run_at(&url("app:hunter2x", "ca.crt"))
        .await
        .fails(69, "Access denied");
    run_at(&url("app:hunter2", "other.crt"))
        .await
        .fails(69, "certificate");
    let plain = database.url_as("plain:hunter2") + "?ssl-mode=disabled";
    assert_eq!(run_at(&plain).await.success(), "ran\n");
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn mariadb_checks_the_password_and_we_check_its_certificate() {
    checks_the_password_and_we_check_its_certificate(Kind::MariaDb, &[]).await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn mysql_checks_the_password_and_we_check_its_certificate() {
    checks_the_password_and_we_check_its_certificate(Kind::MySql, &["tls-version=TLSv1.3"]).await;
}

#[tokio::test]
#[ignore = "needs MariaDB"]
async fn runs_do_not_fill_the_log_of_mariadb_with_aborted_connections() {
    let server = Server::start(Kind::MariaDb, &[]).await;
    let database = server.database().await;
    let locks = Locks::database(&database);
    for _ in 0..10 {
        assert_eq!(locks.try_job(&[]).await, 0);
    }
    let mut count = database.client();
    count.args(["-e", "SHOW GLOBAL STATUS LIKE 'Aborted_clients'"]);
    let row = ran(&mut count).await.success();
    let aborted: u32 = row.split_whitespace().nth(1).unwrap().parse().unwrap();
    // A locker that is closed in the middle of a heartbeat does drop its socket.
    assert!(aborted < 10, "{aborted} of 20");
}
