//! A network namespace of one test's own, with nothing in it but its loopback.
//!
//! A [`Proxy`](crate::Proxy) cannot play a vanished host: its kernel goes on answering TCP's probes.

use std::{env, fs, thread};

use tokio::process::Command;

/// Names the namespace that the test was started from.
const OUTSIDE: &str = "FENCED_LOCK_OUTER_NETWORK";

/// Proof that this process is in a namespace of its own. The shared servers are out of its reach.
#[derive(Debug)]
pub struct Network(());

impl Network {
    /// An address of the loopback that [`vanish`](Self::vanish) cuts off.
    pub const FAR: &str = "127.0.0.2";

    /// Runs the calling test again in a new namespace, where this gives `Some`. Outside it gives
    /// `None`, once the test has passed there. It needs root.
    pub async fn isolate() -> Option<Self> {
        let here = fs::read_link("/proc/self/ns/net").expect("Linux has namespaces");
        if env::var_os(OUTSIDE).is_some_and(|outside| outside != here) {
            succeed(Command::new("ip").args(["link", "set", "lo", "up"])).await;
            return Some(Self(()));
        }
        let mut again = Command::new("unshare");
        again.arg("--net").env(OUTSIDE, here);
        again.arg(env::current_exe().expect("the test has a program"));
        again.args(["--include-ignored", "--exact"]);
        again.arg(thread::current().name().expect("it is a test's thread"));
        let report = succeed(&mut again).await;
        assert!(report.contains("ok. 1 passed"), "{report}");
        None
    }

    /// Drops every packet of the connections to [`FAR`](Self::FAR), in both directions.
    pub async fn vanish(&self) {
        let far = Self::FAR;
        let rules = format!(
            "add table ip test; add chain ip test input {{ type filter hook input priority 0; }}; \
             add rule ip test input ip saddr {far} drop; add rule ip test input ip daddr {far} drop"
        );
        succeed(Command::new("nft").arg(rules)).await;
    }
}

async fn succeed(command: &mut Command) -> String {
    let output = command.kill_on_drop(true).output().await;
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {printed}");
    printed
}
