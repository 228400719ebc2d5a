//! Fenced leases, transaction locks and row locks on PostgreSQL, MySQL, MariaDB and SQLite.
