//! The sequence and the two tables: where they are, and whether they are sound.
//!
//! Lockers that exclude each other must draw from one sequence. So a database has one set of
//! objects for all, except that a set which a locker makes in a schema and a namespace of its own
//! choosing is *private*: the comment on its sequence lists the namespaces that use it. The catalog
//! shows that to every role.

use sha2::{Digest, Sha256};
use sqlx::PgConnection;

use super::sql::{identifier, literal, query};
use crate::{
    error::has_code,
    options::{Options, foreign_format},
};

const PUBLIC: &str = "public";
const PRIVATE_TO: &str = "fenced-lock namespaces:";

/// Where a locker's objects are, in SQL.
pub(super) struct Objects {
    pub(super) schema: String,
    /// A `regclass`.
    pub(super) sequence: String,
    pub(super) state: String,
    pub(super) resource: String,
    /// Whether lockers that exclude this one have since made a sequence in `public`, as earlier
    /// releases do without looking elsewhere.
    pub(super) has_rival: &'static str,
}

pub(super) const RIVAL: &str =
    "another set of fenced_lock objects has been made in the schema public, so fences could fall";

/// A set of objects that exists.
#[derive(Debug)]
struct Found {
    schema: String,
    /// The comment of a private one.
    namespaces: Option<String>,
}

#[derive(Debug, PartialEq)]
struct Choice {
    schema: String,
    /// The comment that its sequence needs and lacks.
    comment: Option<String>,
    is_private: bool,
}

pub(super) enum Problem {
    Unfit(String),
    Failed(sqlx::Error),
}

impl From<sqlx::Error> for Problem {
    fn from(error: sqlx::Error) -> Self {
        Self::Failed(error)
    }
}

/// Finds the objects, creates those that are absent, and checks them.
pub(super) async fn prepare(
    conn: &mut PgConnection,
    options: &Options,
) -> Result<Objects, Problem> {
    let mut choice = look(conn, options).await?;
    let prepared = async {
        if choice.comment.is_some() || !is_whole(conn, &Objects::of(&choice, options)).await? {
            // Even `IF NOT EXISTS` needs the right to create, and races with itself.
            let begin = "BEGIN ISOLATION LEVEL READ COMMITTED;
                SET LOCAL idle_in_transaction_session_timeout = 5000;
                SELECT pg_advisory_xact_lock(1717923427, 2)";
            query(conn, begin).await?;
            choice = look(conn, options).await?;
            let schema = format!(
                "SELECT 1 FROM pg_namespace WHERE nspname = {}",
                literal(&choice.schema)
            );
            if query(conn, schema).await?.len() == 0 {
                query(
                    conn,
                    format!("CREATE SCHEMA {}", identifier(&choice.schema)),
                )
                .await?;
            }
            query(conn, format!("{}COMMIT", choice.script())).await?;
        }
        let objects = Objects::of(&choice, options);
        Ok::<_, Problem>((is_usable(conn, &objects).await?, objects))
    };
    let cause = match prepared.await {
        Ok((true, objects)) => return Ok(objects),
        Ok((false, _)) => "permission denied".to_owned(),
        Err(Problem::Failed(error)) if has_code(&error, "42501") => error.to_string(),
        Err(problem) => return Err(problem),
    };
    let role = query(conn, "ROLLBACK; SELECT quote_ident(current_user)").await?;
    let (role, schema) = (role.text(0, 0).unwrap_or_default(), choice.quoted());
    let create_schema = match choice.schema == PUBLIC {
        true => String::new(),
        false => format!("CREATE SCHEMA IF NOT EXISTS {schema};\n"),
    };
    Err(Problem::Unfit(format!(
        "this role cannot create or use the fenced_lock objects ({cause}); have an owner run:\n\
         {create_schema}{}\
         GRANT USAGE ON SCHEMA {schema} TO {role};\n\
         GRANT USAGE, UPDATE ON SEQUENCE {schema}.fenced_lock_fence TO {role};\n\
         GRANT SELECT, INSERT, UPDATE ON {schema}.fenced_lock_state, {schema}.fenced_lock_resource TO {role};",
        choice.script()
    )))
}

async fn look(conn: &mut PgConnection, options: &Options) -> Result<Choice, Problem> {
    let look = "SELECT coalesce((SELECT nspname FROM pg_namespace
            WHERE nspname IN ('public', current_schema())
                AND has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE')
            ORDER BY nspname <> 'public' LIMIT 1), 'public');
        SELECT nspname, obj_description(c.oid, 'pg_class')
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relname = 'fenced_lock_fence' AND relkind = 'S' AND relpersistence <> 't' ORDER BY 1";
    let rows = query(conn, look).await?;
    let found = (1..rows.len()).map(|row| {
        let schema = rows.text(row, 0).unwrap_or_default().to_owned();
        let comment = rows
            .text(row, 1)
            .filter(|comment| comment.starts_with(PRIVATE_TO));
        let namespaces = comment.filter(|_| schema != PUBLIC).map(str::to_owned);
        Found { schema, namespaces }
    });
    let (wanted, default) = (options.schema.as_deref(), rows.text(0, 0).unwrap_or(PUBLIC));
    choose(
        &found.collect::<Vec<_>>(),
        &options.namespace,
        wanted,
        default,
    )
    .map_err(Problem::Unfit)
}

fn choose(
    found: &[Found],
    namespace: &str,
    wanted: Option<&str>,
    default: &str,
) -> Result<Choice, String> {
    let label = |namespace: &str| hex::encode(&Sha256::digest(namespace)[..8]);
    let lists = |set: &Found, namespace: &str| {
        set.namespaces
            .as_ref()
            .is_some_and(|list| list.contains(&label(namespace)))
    };
    let (lists_us, label) = (|set: &Found| lists(set, namespace), label(namespace));
    // Earlier releases use `public` and have no namespace, so nothing else can serve that.
    let is_public = |set: &Found| set.schema == PUBLIC;
    let preferences: [&dyn Fn(&Found) -> bool; 4] = [
        &|set| is_public(set) && namespace.is_empty(),
        &lists_us,
        &is_public,
        &|set| set.namespaces.is_none() || lists(set, ""),
    ];
    let serving = |serves: &&dyn Fn(&Found) -> bool| {
        let sets: Vec<_> = found.iter().filter(|set| serves(set)).collect();
        Some(sets).filter(|sets| !sets.is_empty())
    };
    let two_counters = |one: &str, other: &str| {
        Err(format!(
            "lockers that exclude each other would draw fences from both the schema {one:?} and the \
             schema {other:?}; keep one set of fenced_lock objects"
        ))
    };
    match (
        &preferences.iter().find_map(serving).unwrap_or_default()[..],
        wanted,
    ) {
        ([one, other, ..], _) => two_counters(&one.schema, &other.schema),
        ([set], Some(wanted)) if set.schema != wanted => two_counters(&set.schema, wanted),
        ([set], _) => Ok(Choice {
            schema: set.schema.clone(),
            comment: None,
            is_private: lists_us(set),
        }),
        ([], _) => {
            let schema = wanted.unwrap_or(default);
            let others = found.iter().find(|set| set.schema == schema);
            let is_own = wanted.is_some() && !namespace.is_empty() && schema != PUBLIC;
            let list = others.and_then(|set| set.namespaces.as_deref());
            let list = list.or(is_own.then_some(PRIVATE_TO));
            Ok(Choice {
                schema: schema.to_owned(),
                comment: list.map(|list| format!("{list} {label}")),
                is_private: list.is_some(),
            })
        }
    }
}

impl Choice {
    fn quoted(&self) -> String {
        match self.schema == PUBLIC {
            true => PUBLIC.to_owned(),
            false => identifier(&self.schema),
        }
    }

    /// The objects of format 1.
    fn script(&self) -> String {
        let schema = self.quoted();
        let comment = self.comment.as_deref().map(|comment| {
            format!(
                "COMMENT ON SEQUENCE {schema}.fenced_lock_fence IS {};\n",
                literal(comment)
            )
        });
        format!(
            "CREATE SEQUENCE IF NOT EXISTS {schema}.fenced_lock_fence;\n\
             CREATE TABLE IF NOT EXISTS {schema}.fenced_lock_resource (id bytea PRIMARY KEY, fence bigint NOT NULL);\n\
             CREATE TABLE IF NOT EXISTS {schema}.fenced_lock_state (id int PRIMARY KEY, format bigint NOT NULL, ceiling bigint NOT NULL);\n\
             INSERT INTO {schema}.fenced_lock_state VALUES (1, 1, 0) ON CONFLICT DO NOTHING;\n{}",
            comment.unwrap_or_default()
        )
    }
}

impl Objects {
    fn of(choice: &Choice, options: &Options) -> Self {
        let schema = choice.quoted();
        let yields =
            choice.schema != PUBLIC && (options.namespace.is_empty() || !choice.is_private);
        Self {
            schema: choice.schema.clone(),
            sequence: format!(
                "{}::regclass",
                literal(&format!("{schema}.fenced_lock_fence"))
            ),
            state: format!("{schema}.fenced_lock_state"),
            resource: format!("{schema}.fenced_lock_resource"),
            has_rival: match yields {
                true => {
                    "EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                    WHERE relname = 'fenced_lock_fence' AND nspname = 'public')"
                }
                false => "false",
            },
        }
    }
}

async fn is_whole(conn: &mut PgConnection, objects: &Objects) -> sqlx::Result<bool> {
    let count = format!(
        "SELECT count(*) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = {}
         AND relname IN ('fenced_lock_fence', 'fenced_lock_resource', 'fenced_lock_state')",
        literal(&objects.schema)
    );
    let row = format!("SELECT 1 FROM {} WHERE id = 1", objects.state);
    Ok(query(conn, count).await?.int(0, 0)? == 3 && query(conn, row).await?.len() == 1)
}

/// Whether the role has the rights that it needs, on objects that are sound.
async fn is_usable(conn: &mut PgConnection, objects: &Objects) -> Result<bool, Problem> {
    let Objects {
        sequence,
        state,
        resource,
        ..
    } = objects;
    let [state_name, resource_name] = [state, resource].map(|table| literal(table));
    let health = format!(
        "SELECT (SELECT format FROM {state} WHERE id = 1),
            has_sequence_privilege(seqrelid, 'UPDATE') AND has_sequence_privilege(seqrelid, 'USAGE, SELECT')
                AND has_table_privilege({state_name}, 'UPDATE'),
            CASE WHEN seqcache <> 1 THEN 'the sequence fenced_lock_fence has a CACHE above 1'
                 WHEN seqincrement <> 1 THEN 'the sequence fenced_lock_fence has an INCREMENT other than 1'
                 WHEN seqcycle THEN 'the sequence fenced_lock_fence has CYCLE set'
                 WHEN seqmax < 2 ^ 62 THEN 'the sequence fenced_lock_fence has a low MAXVALUE'
                 ELSE (SELECT min(CASE relkind WHEN 'S' THEN 'the sequence ' ELSE 'the table ' END
                           || relname || ' is UNLOGGED')
                       FROM pg_class WHERE relpersistence <> 'p'
                           AND oid IN (seqrelid, {state_name}::regclass, {resource_name}::regclass))
            END
         FROM pg_sequence WHERE seqrelid = {sequence}"
    );
    let health = query(conn, health).await?;
    let flaw = health
        .text(0, 2)
        .map(|flaw| format!("{flaw}, so a fence could repeat or fall"));
    match foreign_format(health.int(0, 0)?).or(flaw) {
        Some(why) => Err(Problem::Unfit(why)),
        None => Ok(health.is_true(0, 1)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts lockers one after another, and gives the schema of each, or `!` for a refusal.
    fn start(lockers: &[(&str, Option<&str>)]) -> String {
        let (mut found, mut schemas) = (Vec::<Found>::new(), Vec::new());
        for (namespace, wanted) in lockers {
            let Ok(choice) = choose(&found, namespace, *wanted, PUBLIC) else {
                schemas.push("!".to_owned());
                continue;
            };
            schemas.push(choice.schema.clone());
            if choice.comment.is_some() || !choice.is_private {
                found.retain(|set| set.schema != choice.schema);
                let (schema, namespaces) = (choice.schema, choice.comment);
                found.push(Found { schema, namespaces });
            }
        }
        schemas.join(" ")
    }

    #[test]
    fn one_namespace_never_gets_two_schemas() {
        assert_eq!(
            start(&[("", Some("a")), ("", None), ("", Some("b"))]),
            "a a !"
        );
        assert_eq!(
            start(&[("n", Some("a")), ("n", None), ("n", Some("b"))]),
            "a a !"
        );
        assert_eq!(start(&[("n", None), ("n", Some("a"))]), "public !");
        assert_eq!(
            start(&[("m", Some("a")), ("n", Some("a")), ("n", Some("b"))]),
            "a a !"
        );
    }

    #[test]
    fn a_set_that_serves_the_empty_namespace_is_common() {
        let lockers = [
            ("m", Some("a")),
            ("", Some("a")),
            ("k", None),
            ("k", Some("b")),
        ];
        assert_eq!(start(&lockers), "a a a !");
    }

    #[test]
    fn namespaces_can_have_schemas_of_their_own() {
        let lockers = [("m", Some("a")), ("n", Some("b")), ("", None), ("m", None)];
        assert_eq!(start(&lockers), "a b public a");
    }

    /// Lockers of every release read this comment.
    #[test]
    fn the_comment_of_a_private_set_is_pinned() {
        let comment = choose(&[], "a", Some("locks"), PUBLIC).unwrap().comment;
        assert_eq!(comment.unwrap(), "fenced-lock namespaces: ca978112ca1bbdca");
    }
}
