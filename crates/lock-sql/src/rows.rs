//! The results of plain SQL text, which every database and every pooler accepts.

use futures_util::{StreamExt, future::BoxFuture};
use sqlx::{AssertSqlSafe, ColumnIndex, Database, Decode, Executor, Row};

/// The rows of some statements, as text.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rows(Vec<Vec<Option<String>>>);

/// Some statements failed, after giving these rows.
pub(crate) struct Unfinished {
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) rows: Rows,
    pub(crate) error: sqlx::Error,
}

impl Rows {
    /// Runs `sql` to its end. Boxed, or the compiler cannot prove a caller's future to be `Send`.
    pub(crate) fn fetch<DB: Database>(
        conn: &mut DB::Connection,
        sql: String,
    ) -> BoxFuture<'_, Result<Self, Unfinished>>
    where
        for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
        for<'r> Option<String>: Decode<'r, DB>,
        usize: ColumnIndex<DB::Row>,
    {
        let mut stream = conn.fetch(AssertSqlSafe(sql));
        Box::pin(async move {
            let mut rows = Self::default();
            while let Some(row) = stream.next().await {
                let read =
                    |row: DB::Row| (0..row.len()).map(|n| row.try_get_unchecked(n)).collect();
                match row.and_then(read) {
                    Ok(row) => rows.0.push(row),
                    Err(error) => {
                        return Err(Unfinished {
                            #[cfg(any(feature = "postgres", feature = "mysql"))]
                            rows,
                            error,
                        });
                    }
                }
            }
            Ok(rows)
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// `None` for NULL, or a row that is absent.
    pub(crate) fn text(&self, row: usize, column: usize) -> Option<&str> {
        self.0.get(row)?.get(column)?.as_deref()
    }

    pub(crate) fn int(&self, row: usize, column: usize) -> sqlx::Result<i64> {
        let text = self.text(row, column).ok_or(sqlx::Error::RowNotFound)?;
        text.parse().map_err(sqlx::Error::decode)
    }

    /// Whether the value is true, as any of the databases spells that.
    pub(crate) fn is_true(&self, row: usize, column: usize) -> bool {
        matches!(self.text(row, column), Some("1" | "t"))
    }
}

impl From<Unfinished> for sqlx::Error {
    fn from(unfinished: Unfinished) -> Self {
        unfinished.error
    }
}
