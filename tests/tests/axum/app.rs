//! A server on a loopback port, with a handler that the test drives step by step.

use std::net::SocketAddr;

use axum::{
    Router,
    extract::{Path, Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use lock_axum::{LockLayer, Locked};
use lock_tests::PATIENCE;
use reqwest::{Client, header::RETRY_AFTER};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
    time::timeout,
};

use crate::http2::Connection;

/// Awaits what must happen, and fails the test where it would hang.
pub(crate) async fn soon<T>(event: impl IntoFuture<Output = T>) -> T {
    timeout(PATIENCE, event).await.expect("it happens")
}

/// Serves one route at `/accounts/{id}`.
pub(crate) struct App {
    address: SocketAddr,
    client: Client,
    in_flight: watch::Receiver<usize>,
}

impl App {
    pub(crate) async fn serve(route: MethodRouter) -> Self {
        let (counter, in_flight) = watch::channel(0);
        let route = route.layer(from_fn_with_state(counter, count));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let router = Router::new().route("/accounts/{id}", route);
        tokio::spawn(axum::serve(listener, router).into_future());
        let client = Client::builder().no_proxy().build().unwrap();
        Self {
            address,
            client,
            in_flight,
        }
    }

    /// Serves a [`Script`] behind `layer`.
    pub(crate) async fn scripted(layer: LockLayer<Path<u64>>) -> (Self, Script) {
        let (route, script) = Script::route();
        (Self::serve(route.route_layer(layer)).await, script)
    }

    pub(crate) fn request(&self, method: reqwest::Method, id: &str) -> reqwest::RequestBuilder {
        self.client
            .request(method, format!("http://{}/accounts/{id}", self.address))
    }

    /// Starts a request. Aborting it disconnects.
    pub(crate) fn get(&self, id: &str) -> JoinHandle<reqwest::Result<reqwest::Response>> {
        tokio::spawn(self.request(reqwest::Method::GET, id).send())
    }

    /// Starts a request, and gives a future of the whole reply.
    pub(crate) fn fetch(&self, id: &str) -> impl Future<Output = Reply> + use<> {
        let response = self.get(id);
        async {
            let response = soon(response).await.unwrap().unwrap();
            Reply {
                status: response.status().as_u16(),
                retry: response.headers().contains_key(RETRY_AFTER),
                body: soon(response.text()).await.unwrap(),
            }
        }
    }

    /// Sends a request for account 7 with `more` after its headers, as no well-behaved client would.
    pub(crate) async fn send_raw(&self, more: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).await.unwrap();
        let request = format!("GET /accounts/7 HTTP/1.1\r\nhost: bank\r\n{more}");
        socket.write_all(request.as_bytes()).await.unwrap();
        socket
    }

    /// Opens a connection that many requests can share.
    pub(crate) async fn http2(&self) -> Connection {
        Connection::open(self.address).await
    }

    /// Waits until the server is working on exactly `count` requests.
    pub(crate) async fn until_in_flight(&self, count: usize) {
        soon(self.in_flight.clone().wait_for(|now| *now == count))
            .await
            .unwrap();
    }
}

async fn count(
    State(counter): State<watch::Sender<usize>>,
    request: Request,
    next: Next,
) -> Response {
    struct Counted(watch::Sender<usize>);
    impl Drop for Counted {
        fn drop(&mut self) {
            self.0.send_modify(|count| *count -= 1);
        }
    }
    counter.send_modify(|count| *count += 1);
    let _counted = Counted(counter);
    next.run(request).await
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    /// Whether it has `Retry-After`.
    pub(crate) retry: bool,
    pub(crate) body: String,
}

impl Reply {
    #[track_caller]
    pub(crate) fn assert_ok(&self, body: &str) {
        assert_eq!((self.status, self.body.as_str()), (200, body));
    }

    #[track_caller]
    pub(crate) fn assert_rejected(&self, status: u16) {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.retry, matches!(status, 409 | 503), "{self:?}");
        assert!(
            !self.body.contains("account") && !self.body.contains('/'),
            "{self:?}"
        );
    }
}

/// The calls of a handler that gives its `Locked` to the test, and waits to be told its response.
pub(crate) struct Script(mpsc::UnboundedReceiver<(Locked, Handler)>);

/// A running call of that handler. Dropping this makes it panic.
pub(crate) struct Handler(oneshot::Sender<Response>);

impl Script {
    pub(crate) fn route() -> (MethodRouter, Self) {
        let (calls, script) = mpsc::unbounded_channel();
        let handler = async move |lock: Locked| {
            let (respond, response) = oneshot::channel();
            assert!(calls.send((lock, Handler(respond))).is_ok());
            response.await.expect("the test asked for a panic")
        };
        (get(handler.clone()).post(handler), Self(script))
    }

    /// The next call, with its `Locked` kept by the test as a task would keep it.
    pub(crate) async fn next_with_lock(&mut self) -> (Locked, Handler) {
        soon(self.0.recv()).await.unwrap()
    }

    pub(crate) async fn next(&mut self) -> Handler {
        self.next_with_lock().await.1
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.0.is_empty()
    }
}

impl Handler {
    #[track_caller]
    pub(crate) fn respond(self, response: impl IntoResponse) {
        assert!(
            self.0.send(response.into_response()).is_ok(),
            "the handler was stopped"
        );
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.0.is_closed()
    }
}
