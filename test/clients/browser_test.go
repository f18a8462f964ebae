//go:build clients

package clients

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/tenure-db/tenure/internal/testing/testbed"
)

// WebDriver's names for two keys.
const (
	enterKey = "\ue007"
	tabKey   = "\ue004"
)

type jsonObject = map[string]any

// browser is a headless Chromium, driven through chromedriver's WebDriver protocol.
type browser struct {
	t       *testing.T
	session string
}

func startBrowser(t *testing.T) *browser {
	chromium, err := exec.LookPath("chromium")
	check(t, err)
	port := testbed.Port(t)
	testbed.Launch(t, testbed.Command("chromedriver", fmt.Sprint("--port=", port))).WaitLog("started successfully")
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--no-proxy-server", "--hide-scrollbars",
		// One name leads to loopback, as after DNS rebinding. No other is looked up.
		"--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // Chromium does not start as root otherwise.
	}
	b := &browser{t: t, session: fmt.Sprintf("http://127.0.0.1:%d/session", port)}
	var started struct{ SessionID string }
	b.call(http.MethodPost, "", jsonObject{"capabilities": jsonObject{"alwaysMatch": jsonObject{
		"goog:chromeOptions": jsonObject{"binary": chromium, "args": args},
		"goog:loggingPrefs":  jsonObject{"browser": "SEVERE"},
	}}}, &started)
	b.session += "/" + started.SessionID
	t.Cleanup(func() { b.call(http.MethodDelete, "", jsonObject{}, nil) })
	return b
}

func (b *browser) call(method, path string, body jsonObject, result any) {
	b.t.Helper()
	encoded, err := json.Marshal(body)
	check(b.t, err)
	request, err := http.NewRequest(method, b.session+path, bytes.NewReader(encoded))
	check(b.t, err)
	response, err := (&http.Client{Timeout: testbed.Patience}).Do(request)
	check(b.t, err)
	defer response.Body.Close()
	var answer struct{ Value json.RawMessage }
	check(b.t, json.NewDecoder(response.Body).Decode(&answer))
	if response.StatusCode != http.StatusOK {
		b.t.Fatalf("%s %v: %.500s", path, body, answer.Value)
	}
	if result != nil {
		check(b.t, json.Unmarshal(answer.Value, result))
	}
}

func (b *browser) open(address string) {
	b.call(http.MethodPost, "/url", jsonObject{"url": address}, nil)
}

// evaluate returns the value of an expression in the page, as text.
func (b *browser) evaluate(expression string) (value string) {
	b.t.Helper()
	b.call(http.MethodPost, "/execute/sync", jsonObject{"script": "return Promise.resolve(" + expression + ").then(String)", "args": []any{}}, &value)
	return value
}

func (b *browser) text() string { return b.evaluate("document.body.innerText") }

// await waits until the page shows all the texts.
func (b *browser) await(texts ...string) {
	b.t.Helper()
	testbed.Eventually(b.t, "the page", func() error {
		shown := b.text()
		for _, text := range texts {
			if !strings.Contains(shown, text) {
				return fmt.Errorf("%q is not in:\n%s", text, shown)
			}
		}
		return nil
	})
}

// press types on the keyboard.
func (b *browser) press(keys string) {
	var actions []jsonObject
	for _, key := range keys {
		actions = append(actions, jsonObject{"type": "keyDown", "value": string(key)}, jsonObject{"type": "keyUp", "value": string(key)})
	}
	b.call(http.MethodPost, "/actions", jsonObject{"actions": []jsonObject{{"type": "key", "id": "keyboard", "actions": actions}}}, nil)
}

// follow tabs to the link with some text, and presses Enter.
func (b *browser) follow(text string) {
	b.t.Helper()
	for range 100 {
		b.press(tabKey)
		if b.evaluate("document.activeElement.innerText") == text {
			b.press(enterKey)
			return
		}
	}
	b.t.Fatalf("the keyboard does not reach %q in:\n%s", text, b.text())
}

func (b *browser) devTools(command string, parameters jsonObject, result any) {
	b.call(http.MethodPost, "/goog/cdp/execute", jsonObject{"cmd": command, "params": parameters}, result)
}

// window sets the size of the page, and whether the reader likes it light or dark.
func (b *browser) window(width, height int, scheme string) {
	b.devTools("Emulation.setDeviceMetricsOverride", jsonObject{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false}, nil)
	b.devTools("Emulation.setEmulatedMedia", jsonObject{"features": []jsonObject{{"name": "prefers-color-scheme", "value": scheme}}}, nil)
}

func (b *browser) screenshot() []byte {
	var shot struct{ Data []byte }
	b.devTools("Page.captureScreenshot", jsonObject{}, &shot)
	return shot.Data
}

// errors returns the scripts' errors and the policy's violations since the last call.
func (b *browser) errors() (messages []string) {
	var entries []struct{ Source, Message string }
	b.call(http.MethodPost, "/se/log", jsonObject{"type": "browser"}, &entries)
	for _, entry := range entries {
		if entry.Source != "network" {
			messages = append(messages, entry.Message)
		}
	}
	return messages
}
