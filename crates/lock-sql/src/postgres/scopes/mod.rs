//! The SQL of scopes, and the settings that they make.

mod locks;
mod records;

use std::sync::Arc;

use super::{fences, leases::Shared, prepared::Prepared, sql::CLIENT_CHECK};
use crate::{
    options::{Isolation, Options},
    server::{isolation, millis},
};

pub(super) struct PgScopes {
    shared: Arc<Shared>,
    pooled: bool,
    draw: Prepared,
    isolation: Isolation,
    /// What the name of a resource is hashed after.
    prefix: String,
    /// The settings of a scope, and their values.
    settings: Vec<(&'static str, u128)>,
}

impl PgScopes {
    pub(super) fn new(shared: &Arc<Shared>, options: &Options, pooled: bool) -> Self {
        let mut settings = Vec::new();
        if shared.defaults.can_check_client {
            settings.push(("client_connection_check_interval", millis(CLIENT_CHECK)));
        }
        // The kernel of a host that is alive answers these probes, however slow its scope is. A
        // `tcp_user_timeout` would also cut off one that is slow to read a large result.
        if !pooled {
            let seconds = |part| {
                (options.session_timeout / part)
                    .as_secs()
                    .clamp(1, 30_000)
                    .into()
            };
            settings.push(("tcp_keepalives_idle", seconds(2)));
            settings.push(("tcp_keepalives_interval", seconds(6)));
            settings.push(("tcp_keepalives_count", 3));
        }
        let mut prefix = options.namespace.clone();
        if !prefix.is_empty() {
            prefix.push('\0');
        }
        Self {
            shared: Arc::clone(shared),
            pooled,
            draw: Prepared::new(&fences::draw(&shared.objects, "$1::bytea", "$2::bool")),
            isolation: isolation(options, shared.defaults.serializable),
            prefix,
            settings,
        }
    }

    fn set(&self, extent: &str) -> String {
        let set = |(name, value): &(_, _)| format!("SET {extent} {name} = {value};");
        self.settings.iter().map(set).collect()
    }
}
