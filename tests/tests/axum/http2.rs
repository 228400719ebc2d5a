//! A client with one HTTP/2 connection, whose streams the test controls.

use std::net::SocketAddr;

use axum::{
    body::Bytes,
    http::{Request, header::RETRY_AFTER, request::Builder},
};
use h2::{SendStream, client::SendRequest};
use tokio::net::TcpStream;

use crate::app::{Reply, soon};

pub(crate) struct Connection(SendRequest<Bytes>);

pub(crate) fn post(id: &str) -> Builder {
    Request::post(format!("http://bank/accounts/{id}"))
}

impl Connection {
    pub(crate) async fn open(address: SocketAddr) -> Self {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let (requests, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        Self(requests)
    }

    /// Sends the head of a request, and gives its body to write and a future of the whole reply.
    pub(crate) fn start(
        &self,
        head: Builder,
        ends: bool,
    ) -> (SendStream<Bytes>, impl Future<Output = Reply> + use<>) {
        let head = head.body(()).unwrap();
        let (response, stream) = self.0.clone().send_request(head, ends).unwrap();
        let reply = async {
            let (head, mut received) = soon(response).await.unwrap().into_parts();
            let mut body = Vec::new();
            while let Some(data) = soon(received.data()).await {
                body.extend(data.unwrap());
            }
            Reply {
                status: head.status.as_u16(),
                retry: head.headers.contains_key(RETRY_AFTER),
                body: String::from_utf8(body).unwrap(),
            }
        };
        (stream, reply)
    }

    pub(crate) fn fetch(&self, id: &str) -> impl Future<Output = Reply> + use<> {
        self.start(post(id), true).1
    }

    pub(crate) fn upload(&self, id: &str, data: Bytes) -> impl Future<Output = Reply> + use<> {
        let (mut stream, reply) = self.start(post(id).header("content-length", data.len()), false);
        stream.send_data(data, true).unwrap();
        reply
    }
}
