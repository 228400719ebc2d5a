//! `LockLayer` over real sockets, with a real HTTP client.

mod app;
mod backend;
mod clients;
mod handlers;
mod layering;
mod rejections;
mod streams;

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
