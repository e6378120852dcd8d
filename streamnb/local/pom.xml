<?xml version="1.0" encoding="UTF-8"?>
<!-- Not a build: it only names the jars that run an Apache Kafka broker. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>streamnb</groupId>
  <artifactId>local-broker</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>4.3.1</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
