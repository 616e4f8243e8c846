package testbroker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// jdk is a Java installation with Maven: the one on PATH, or else conda-forge's.
type jdk struct{ prefix string }

func findJDK(ctx context.Context) (jdk, error) {
	if onPath("javac") && onPath("mvn") {
		return jdk{}, nil
	}
	prefix, err := cached("java", conda(ctx, "openjdk=17", "maven"))
	return jdk{prefix}, err
}

func (j jdk) program(name string) string {
	if j.prefix == "" {
		return name
	}
	return filepath.Join(j.prefix, "bin", name)
}

func (j jdk) run(ctx context.Context, dir, name string, args ...string) error {
	cmd := exec.CommandContext(ctx, j.program(name), args...)
	cmd.Dir = dir
	if j.prefix != "" {
		cmd.Env = append(os.Environ(), "JAVA_HOME="+filepath.Join(j.prefix, "lib", "jvm"))
	}
	return run(cmd)
}

// fetchJars returns a class path of RocketMQ's artifacts and all that they need.
func (j jdk) fetchJars(ctx context.Context, version string, artifacts ...string) (string, error) {
	name := "rocketmq-" + artifacts[0] + "-" + version
	dir, err := cached(name, func(dir string) error {
		progressf("fetching %s with Maven", name)
		pom := []string{
			"<project><modelVersion>4.0.0</modelVersion><packaging>pom</packaging>",
			"<groupId>mq</groupId><artifactId>testbroker</artifactId><version>0</version><dependencies>",
		}
		for _, artifact := range artifacts {
			pom = append(pom, fmt.Sprintf("<dependency><groupId>org.apache.rocketmq</groupId>"+
				"<artifactId>rocketmq-%s</artifactId><version>%s</version></dependency>", artifact, version))
		}
		if err := (site{dir: dir}).write("pom.xml", append(pom, "</dependencies></project>")...); err != nil {
			return err
		}
		return j.run(ctx, dir, "mvn", "--batch-mode", "--quiet", "dependency:copy-dependencies", "-DoutputDirectory=lib")
	})
	return filepath.Join(dir, "lib", "*"), err
}

// withoutReplication puts config/NoReplication.java on a class path of RocketMQ 5.
func (j jdk) withoutReplication(ctx context.Context, version, classPath string) (string, error) {
	source := configFile("NoReplication.java")
	dir, err := cached("rocketmq-patch-"+version+"-"+fingerprint(source), func(dir string) error {
		s := site{dir: dir}
		if err := errors.Join(
			s.write("NoReplication.java", source),
			s.write("classes/META-INF/service/org.apache.rocketmq.store.ha.HAService", "NoReplication"),
		); err != nil {
			return err
		}
		if err := j.run(ctx, dir, "javac", "-proc:none", "-cp", classPath, "-d", "classes", "NoReplication.java"); err != nil {
			return err
		}
		return j.run(ctx, dir, "jar", "cf", "patch.jar", "-C", "classes", ".")
	})
	return strings.Join([]string{filepath.Join(dir, "patch.jar"), classPath}, string(os.PathListSeparator)), err
}

// installRocket returns the java command and the class path of a broker and name server.
func installRocket(ctx context.Context, version string) (java, classPath string, err error) {
	if err := checkVersion("RocketMQ", version); err != nil {
		return "", "", err
	}
	j, err := findJDK(ctx)
	if err != nil {
		return "", "", err
	}
	classPath, err = j.fetchJars(ctx, version, "broker", "namesrv")
	if err == nil && !isRocket4(version) {
		classPath, err = j.withoutReplication(ctx, version, classPath)
	}
	return j.program("java"), classPath, err
}

func isRocket4(version string) bool { return strings.HasPrefix(version, "4.") }
