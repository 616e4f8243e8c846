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
	var coordinates []string
	for _, artifact := range artifacts {
		coordinates = append(coordinates, "org.apache.rocketmq:rocketmq-"+artifact+":"+version)
	}
	return j.fetchMaven(ctx, "rocketmq-"+artifacts[0]+"-"+version, coordinates...)
}

// fetchMaven returns a class path of each GROUP:ARTIFACT:VERSION and all that they need.
func (j jdk) fetchMaven(ctx context.Context, name string, coordinates ...string) (string, error) {
	dir, err := cached(name, func(dir string) error {
		progressf("fetching %s with Maven", name)
		pom := []string{
			"<project><modelVersion>4.0.0</modelVersion><packaging>pom</packaging>",
			"<groupId>mq</groupId><artifactId>testbroker</artifactId><version>0</version><dependencies>",
		}
		for _, coordinate := range coordinates {
			part := strings.Split(coordinate, ":")
			pom = append(pom, fmt.Sprintf("<dependency><groupId>%s</groupId><artifactId>%s</artifactId>"+
				"<version>%s</version></dependency>", part[0], part[1], part[2]))
		}
		if err := (site{dir: dir}).write("pom.xml", append(pom, "</dependencies></project>")...); err != nil {
			return err
		}
		return j.run(ctx, dir, "mvn", "--batch-mode", "--quiet", "dependency:copy-dependencies", "-DoutputDirectory=lib")
	})
	return filepath.Join(dir, "lib", "*"), err
}

// rocketInstall is what it takes to run a name server or broker of one version.
type rocketInstall struct {
	jdk
	version, classPath string
	launcher           string // the main class, from config/
}

func installRocket(ctx context.Context, version string) (r rocketInstall, err error) {
	if err := checkVersion("RocketMQ", version); err != nil {
		return r, err
	}
	r = rocketInstall{version: version, launcher: "Rocket5"}
	if isRocket4(version) {
		r.launcher = "Rocket4"
	}
	if r.jdk, err = findJDK(ctx); err != nil {
		return r, err
	}
	jars, err := r.fetchJars(ctx, version, "broker", "namesrv")
	if err != nil {
		return r, err
	}
	launcherJar, err := r.buildLauncher(ctx, jars)
	r.classPath = launcherJar + string(os.PathListSeparator) + jars
	return r, err
}

func (r rocketInstall) buildLauncher(ctx context.Context, jars string) (jar string, err error) {
	file := r.launcher + ".java"
	dir, err := cached("rocketmq-launcher-"+r.version+"-"+fingerprint(configFile(file)), func(dir string) error {
		s := site{dir: dir}
		// RocketMQ 4 does not look for this service.
		const service = "classes/META-INF/service/org.apache.rocketmq.store.ha.HAService"
		if err := errors.Join(s.write(file, configFile(file)), s.write(service, "Rocket5$LocalReplication")); err != nil {
			return err
		}
		if err := r.run(ctx, dir, "javac", "-proc:none", "-cp", jars, "-d", "classes", file); err != nil {
			return err
		}
		return r.run(ctx, dir, "jar", "cf", "launcher.jar", "-C", "classes", ".")
	})
	return filepath.Join(dir, "launcher.jar"), err
}

// classArchive returns the classes that a broker loads, parsed ahead of time,
// which halves the cost of a start. Making it takes one trial run.
func (r rocketInstall) classArchive(ctx context.Context) (string, error) {
	key := fingerprint(findProgram(r.program("java")) + r.classPath)
	dir, err := cached("rocketmq-classes-"+r.version+"-"+key, func(dir string) error {
		return Run(ctx, func(t T) error {
			trial := RocketOptions{Version: r.version, FullSpeed: true, JVMArgs: []string{noTLS, "-XX:DumpLoadedClassList=classes"}}
			broker := StartRocket(t, trial).Brokers[0]
			if err := errors.Join(broker.Stop(), os.Mkdir(dir, 0o755)); err != nil {
				return err
			}
			return r.run(ctx, dir, "java", "-Xshare:dump", "-XX:+UseSerialGC", "-cp", r.classPath,
				"-XX:SharedClassListFile="+broker.path("classes"), "-XX:SharedArchiveFile=classes.jsa")
		})
	})
	return filepath.Join(dir, "classes.jsa"), err
}

func isRocket4(version string) bool { return strings.HasPrefix(version, "4.") }
