//! The model client against a scripted HTTP server.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use super::*;

pub(super) struct Seen {
    head: String,
    body: Value,
    /// Stays open until the test drops it.
    socket: BufReader<TcpStream>,
}

/// Gives each request the next reply, byte for byte.
pub(super) async fn serve(replies: Vec<String>) -> (String, mpsc::UnboundedReceiver<Seen>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let (sender, seen) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        for reply in replies {
            let (mut socket, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
            while socket.read_line(&mut head).await.unwrap() > 2 {}
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
            let mut body = vec![0; length.parse().unwrap()];
            socket.read_exact(&mut body).await.unwrap();
            socket.write_all(reply.as_bytes()).await.unwrap();
            let _ = sender.send(Seen { head, body: serde_json::from_slice(&body).unwrap(), socket });
        }
    });
    (url, seen)
}

pub(super) fn reply(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n{body}", body.len())
}

fn unfinished(events: &[Value]) -> String {
    format!("HTTP/1.1 200 OK\r\n\r\n{}", stream(events))
}

async fn chat(endpoint: Endpoint) -> Result<Completion, ModelError> {
    ModelClient::new(endpoint).unwrap().chat(&ask("hi"), &mut |_| {}).await
}

#[tokio::test]
async fn a_rejected_parameter_is_changed_once_and_for_all() {
    let answer = reply(200, "", &stream(&[delta(json!({"content": "hi"})), finish("stop")]));
    let unknown = reply(400, "", "Unknown parameter: 'stream_options'");
    let renamed = reply(400, "", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.");
    let (url, mut seen) = serve(vec![unknown.clone(), renamed, answer, unknown]).await;
    let model = ModelClient::new(Endpoint { max_tokens: Some(9), ..endpoint(Provider::OpenAi, &url) }).unwrap();
    assert_eq!(model.chat(&ask("hi"), &mut |_| {}).await.unwrap().text, "hi");
    assert!(matches!(model.chat(&ask("hi"), &mut |_| {}).await, Err(ModelError::Permanent(_))));
    for expected in [[true, true, false], [false, true, false], [false, false, true], [false, false, true]] {
        let body = seen.recv().await.unwrap().body;
        assert_eq!(
            ["stream_options", "max_tokens", "max_completion_tokens"].map(|key| body.get(key).is_some()),
            expected
        );
    }
}

#[tokio::test]
async fn credentials_are_sent_but_never_shown() {
    for (provider, header) in
        [(Provider::OpenAi, "authorization: Bearer sk-123"), (Provider::Anthropic, "x-api-key: sk-123")]
    {
        let (url, mut seen) = serve(vec![reply(401, "", "bad key sk-123, p@ss, dTpwQHNz, query-token")]).await;
        let url = url.replace("://", "://u:p%40ss@") + "?key=query-token";
        let error = chat(Endpoint { api_key: Some("sk-123\n".into()), ..endpoint(provider, &url) }).await.unwrap_err();
        let ModelError::Permanent(message) = error else { panic!("{error:?}") };
        assert!(message.ends_with("HTTP 401: bad key [redacted], [redacted], [redacted], [redacted]"), "{message}");
        assert!(!message.contains('@'));
        assert!(seen.recv().await.unwrap().head.contains(header));
    }
}

#[tokio::test]
async fn a_rate_limit_says_how_long_to_wait_and_a_redirect_is_not_followed() {
    let (url, _seen) = serve(vec![reply(429, "retry-after: 3\r\n", ""), reply(307, "location: /other\r\n", "")]).await;
    let limited = chat(endpoint(Provider::OpenAi, &url)).await;
    assert!(matches!(limited, Err(ModelError::RateLimited { wait: Some(wait), .. }) if wait.as_secs() == 3));
    assert!(
        matches!(chat(endpoint(Provider::OpenAi, &url)).await, Err(ModelError::Permanent(words)) if words.contains("307"))
    );
}

#[tokio::test]
async fn a_stall_is_retryable_unless_the_answer_is_whole() {
    let text = delta(json!({"content": "hi"}));
    let (url, _seen) =
        serve(vec![String::new(), unfinished(std::slice::from_ref(&text)), unfinished(&[text, finish("stop")])]).await;
    let hasty = Endpoint { stall_after: Duration::from_millis(500), ..endpoint(Provider::OpenAi, &url) };
    for _ in 0..2 {
        assert!(matches!(chat(hasty.clone()).await, Err(ModelError::Retryable(words)) if words.contains("stalled")));
    }
    assert_eq!(chat(hasty).await.unwrap().text, "hi");
}

#[tokio::test]
async fn a_dropped_connection_is_retryable() {
    let (url, _) = serve(vec![String::new()]).await;
    assert!(matches!(chat(endpoint(Provider::OpenAi, &url)).await, Err(ModelError::Retryable(_))));
}

#[tokio::test]
async fn dropping_the_future_closes_the_connection() {
    let (url, mut seen) = serve(vec![unfinished(&[delta(json!({"content": "hi"}))])]).await;
    let model = ModelClient::new(endpoint(Provider::OpenAi, &url)).unwrap();
    let (sender, mut texts) = mpsc::unbounded_channel();
    let task =
        tokio::spawn(async move { model.chat(&ask("hi"), &mut |text| sender.send(text.to_owned()).unwrap()).await });
    assert_eq!(texts.recv().await.unwrap(), "hi");
    task.abort();
    let mut socket = seen.recv().await.unwrap().socket;
    assert!(tokio::time::timeout(LONG, socket.read_u8()).await.unwrap().is_err());
}
