//! `LockLayer` over real sockets, with a real HTTP client.

mod app;
mod backend;
mod bounds;
mod clients;
mod handlers;
mod http2;
mod layering;
mod optional;
mod rejections;
mod streams;
mod uploads;

/// Runs each of the named cases, which take a `Backend`, on every backend.
macro_rules! on_every_backend {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            use $crate::backend::Backend;

            #[tokio::test]
            async fn local() {
                super::$case(Backend::local()).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn file() {
                super::$case(Backend::file().await).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = "needs PostgreSQL"]
            async fn postgres() {
                super::$case(Backend::postgres().await).await;
            }
        }
    )+};
}
pub(crate) use on_every_backend;
