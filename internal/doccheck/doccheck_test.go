// Package doccheck tests what the README and the manual claim about the module itself.
package doccheck

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

const root = "../.."

func goTool(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir = root
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", strings.Join(args, " "), err, out)
	}
	return string(out)
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestReadmeProgramRuns(t *testing.T) {
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read(t, root+"/README.md"), -1)
	if len(blocks) != 1 {
		t.Fatalf("the README has %d blocks of Go, and this test runs one", len(blocks))
	}
	program := filepath.Join(t.TempDir(), "main.go")
	if err := os.WriteFile(program, []byte(blocks[0][1]), 0o600); err != nil {
		t.Fatal(err)
	}
	if out := goTool(t, "run", program); !strings.Contains(out, "billing order 1, attempt 1") {
		t.Errorf("it printed %q", out)
	}
}

func TestPagesQuoteTheirExamples(t *testing.T) {
	for page, example := range map[string]string{"tutorial.md": "service", "recipes.md": "recipes"} {
		files, _ := filepath.Glob(root + "/examples/" + example + "/*.go")
		var code strings.Builder
		for _, file := range files {
			code.WriteString(read(t, file))
		}
		blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read(t, root+"/docs/"+page), -1)
		if len(blocks) == 0 {
			t.Errorf("%s has no code", page)
		}
		for _, block := range blocks {
			if !strings.Contains(code.String(), block[1]) {
				t.Errorf("%s has code that examples/%s lacks:\n%s", page, example, block[1])
			}
		}
	}
}

func TestAnAdapterLinksOnlyItsOwnClient(t *testing.T) {
	owners := map[string]string{
		"github.com/nsqio/go-nsq": "./nsq", "github.com/rabbitmq/": "./rabbit", "github.com/apache/rocketmq": "./rocket",
		"go.opentelemetry.io/": "./mqotel", "github.com/nsqio/nsq/": "nobody",
		"github.com/ThreeDotsLabs/": "./mqwatermill", "github.com/nats-io/nats.go": "./nats", "github.com/nats-io/nats-server": "nobody",
		"github.com/twmb/": "./kafka",
	}
	for _, pkg := range []string{".", "./mem", "./nsq", "./rabbit", "./rocket", "./nats", "./kafka", "./mqotel", "./mqsql", "./mqtest", "./mqwatermill"} {
		linked := goTool(t, "list", "-deps", pkg)
		for dependency, owner := range owners {
			if links := strings.Contains(linked, dependency); links != (owner == pkg) {
				t.Errorf("%s links %s: %v", pkg, dependency, links)
			}
		}
	}
}

func TestOnlyItsOwnPackageLinksWatermill(t *testing.T) {
	for line := range strings.Lines(goTool(t, "list", "-f", "{{.ImportPath}} {{.Deps}}", "./...")) {
		pkg, linked, _ := strings.Cut(line, " ")
		if strings.Contains(linked, "github.com/ThreeDotsLabs/") != strings.HasSuffix(pkg, "/mqwatermill") {
			t.Errorf("%s is wrong about linking Watermill", pkg)
		}
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages, _ := filepath.Glob(root + "/docs/*.md")
	links, headings := regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`), regexp.MustCompile(`(?m)^#+ (.*)$`)
	punctuation := regexp.MustCompile(`[^a-z0-9 _-]`)
	for _, page := range append(pages, root+"/README.md", root+"/CONTRIBUTING.md", root+"/CHANGELOG.md") {
		text := regexp.MustCompile("(?s)```.*?```|`[^`\n]*`").ReplaceAllString(read(t, page), "")
		for _, link := range links.FindAllStringSubmatch(text, -1) {
			target, anchor := page, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			_, err := os.Stat(target)
			found := err == nil && anchor == ""
			if err == nil && anchor != "" {
				for _, heading := range headings.FindAllStringSubmatch(read(t, target), -1) {
					found = found || anchor == strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-")
				}
			}
			if !found {
				t.Errorf("%s: %s leads nowhere", filepath.Base(page), link[0])
			}
		}
	}
}
